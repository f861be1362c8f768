package es_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/signals"
)

const seeds = 200

// run trains on the known-answer problem, and hands over each step as a chain sees it.
func run(t *testing.T, p *estest.Problem, steps, batch int, measure func(step int) chain.Measure, see func(*chain.Input)) {
	c, err := chain.New()
	if err != nil {
		t.Fatal(err)
	}
	for step := range steps {
		o, grad := p.Observe(batch, measure(step))
		if _, err := c.Step(&o); err != nil {
			t.Fatal(err)
		}
		see(c.Last())
		p.Update(0.02, grad)
	}
}

func perSample(int) chain.Measure { return chain.MeasureNoise }

func probeEvery(interval int) func(int) chain.Measure {
	return func(step int) chain.Measure {
		if step < 12 || step%interval == 0 {
			return chain.MeasureProbe
		}
		return 0
	}
}

func fitOnline(steps, batch int, measure func(int) chain.Measure) func(*testing.T, *estest.Problem) es.Fit {
	return func(t *testing.T, p *estest.Problem) es.Fit {
		var online es.Online
		run(t, p, steps, batch, measure, func(in *chain.Input) { online.Add(in, es.Options{FStar: new(p.FStar())}) })
		return online.Estimate.Fit
	}
}

// fitCheckpoints measures the second moment on 64 samples at 40 points whose loss and G are known exactly.
func fitCheckpoints(t *testing.T, p *estest.Problem) es.Fit {
	var rows []es.Row
	run(t, p, 400, 4, probeEvery(1000), func(in *chain.Input) {
		if in.Step%10 == 0 {
			loss, grad := p.Exact()
			o, _ := p.Observe(64, chain.MeasureNoise)
			rows = append(rows, es.Row{Loss: loss, FullGradNormSq: grad, Moment: o.PartNormSq.Or(0), Weight: 1})
		}
	})
	fit, _ := es.FitMoments(rows, p.FStar())
	return fit
}

func TestIntervalsCoverTheKnownAnswer(t *testing.T) {
	if testing.Short() {
		t.Skip("it trains a thousand runs")
	}
	for name, c := range map[string]struct {
		fit func(*testing.T, *estest.Problem) es.Fit
		// widest is the greatest mean width of A's interval, over A, as wide intervals cover easily.
		widest float64
	}{
		"online, 300 steps":     {fitOnline(300, 32, perSample), 0.5},
		"online, 1500 steps":    {fitOnline(1500, 16, perSample), 0.2},
		"online, probes":        {fitOnline(1500, 8, probeEvery(10)), 1.5},
		"table of measurements": {fitCheckpoints, 0.7},
	} {
		t.Run(name, func(t *testing.T) {
			var covered [3]float64
			var width float64
			for seed := range uint64(seeds) {
				p := estest.New(seed)
				fit := c.fit(t, p)
				width += (fit.High.A - fit.Low.A) / p.Constants().A / seeds
				for j, holds := range estest.Covers(fit, p.Constants()) {
					if holds {
						covered[j] += 100.0 / seeds
					}
				}
			}
			t.Logf("A, B and C are covered %.1f%% of the time; A's interval is %.2f of A", covered, width)
			if min(covered[0], covered[1], covered[2]) < 85 || max(covered[0], covered[1], covered[2]) > 97 || width > c.widest {
				t.Fail()
			}
		})
	}
}

func TestEqualCurvaturesAreFlaggedAsConfounded(t *testing.T) {
	// With H = I, G is 2δ everywhere, so only A + B shows.
	flagged, falsely, covered := 0, 0, 0
	for seed := range uint64(20) {
		equal := func() *estest.Problem { return estest.NewWith(seed, []float64{0.2, 0.2, 0.2}, 0.5, []float64{5, 5, 5}) }
		if fitCheckpoints(t, equal()).Confounded {
			flagged++
		}
		// A run also has the slope between its batches, which tells A.
		if estest.Covers(fitOnline(1000, 16, perSample)(t, equal()), equal().Constants()) == [3]bool{true, true, true} {
			covered++
		}
		if fitOnline(1000, 16, perSample)(t, estest.New(seed)).Confounded {
			falsely++
		}
	}
	if flagged < 17 || covered < 15 || falsely > 1 {
		t.Errorf("of 20 runs, %d were flagged and %d covered, and %d with unequal curvatures were flagged", flagged, covered, falsely)
	}
}

func exactRows(truth es.Constants, fStar float64, n int, grad func(gap float64) float64) (rows []es.Row) {
	for k := range n {
		gap := 3 * math.Exp(-6*float64(k)/float64(n))
		g := grad(gap)
		rows = append(rows, es.Row{Loss: fStar + gap, FullGradNormSq: g, Moment: truth.SecondMoment(gap, g), Weight: 1})
	}
	return rows
}

func TestExactRowsGiveExactConstants(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, truth := range []es.Constants{{A: 1.5, B: 0.25, C: 0.3}, {B: 1, C: 2}, {B: 7}, {A: 2}, {C: 1e-30}, {A: 1e6, B: 3e5, C: 1e7}} {
		for _, n := range []int{3, 4, 29, 500} {
			for _, grad := range []func(float64) float64{
				func(gap float64) float64 { return gap * (0.5 + random.Float64()) },
				func(gap float64) float64 { return math.Pow(gap, 1.01) },
			} {
				rows := exactRows(truth, -4, n, grad)
				for i := range rows {
					rows[i].FullGradNormSq *= min(1, rows[0].Moment) // G is no larger than the moment.
					rows[i].Moment = truth.SecondMoment(rows[i].Loss+4, rows[i].FullGradNormSq)
				}
				fit, _ := es.FitMoments(rows, -4)
				got := fit.Best
				miss := es.Constants{A: math.Abs(got.A - truth.A), B: math.Abs(got.B - truth.B), C: math.Abs(got.C - truth.C)}
				if miss.SecondMoment(3, rows[0].FullGradNormSq) > 1e-9*rows[0].Moment || n > 3 && fit.Confounded {
					t.Errorf("%d rows of %v gave %+v", n, truth, fit)
				}
			}
		}
	}
}

func TestCollinearRowsGiveTheWholeRange(t *testing.T) {
	// G = 2δ, so anything from A = 3 and B = 0 to A = 0 and B = 3 fits exactly.
	fit, _ := es.FitMoments(exactRows(es.Constants{A: 1, B: 2, C: 0.5}, 0, 50, func(gap float64) float64 { return 2 * gap }), 0)
	if off := max(fit.Low.A, fit.Low.B, math.Abs(fit.High.A-3), math.Abs(fit.High.B-3), fit.High.C-0.5, 0.5-fit.Low.C); off > 1e-4 || !fit.Confounded {
		t.Errorf("got %+v", fit)
	}
}

func TestNoiseInGDoesNotShrinkB(t *testing.T) {
	truth, random := es.Constants{A: 0.5, B: 3, C: 1}, rand.New(rand.NewPCG(3, 4))
	var rows []es.Row
	for k := range 4000 {
		gap, grad := 2-float64(k)/2500, 1+0.5*math.Sin(float64(k)/100)
		rows = append(rows, es.Row{
			Loss: gap, FullGradNormSq: grad + 0.5*random.NormFloat64(),
			Moment: truth.SecondMoment(gap, grad) * (1 + 0.05*random.NormFloat64()), Weight: 1,
		})
	}
	// Least squares would find a third of B, as two thirds of G's variance are noise.
	if fit, instrumented := es.FitMoments(rows, 0); !instrumented || math.Abs(fit.Best.B-3) > 0.3 {
		t.Errorf("instrumented %v: %+v", instrumented, fit)
	}
}

func TestRollingFollowsTwoPhases(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	rolling := es.Rolling{FStar: new(0.0)}
	var regimes []string
	covered, bounds := 0, 0
	for k := range 400 {
		truth := es.Constants{A: 10, B: 1, C: 0.1}
		if k >= 200 {
			truth = es.Constants{A: 0.1, B: 20, C: 0.1}
		}
		gap, grad := 0.2+random.Float64(), 0.2+random.Float64()
		moment := truth.SecondMoment(gap, grad) * math.Exp(0.1*random.NormFloat64())
		point := rolling.Add(es.Row{Loss: gap, FullGradNormSq: grad, Moment: moment, Weight: 1})
		if k == 199 || k == 399 {
			regimes = append(regimes, point.Regime)
		}
		if point.Bound > 0 {
			bounds++
		}
		if moment <= point.Bound {
			covered++
		}
	}
	if regimes[0] != signals.RegimeSuboptimality || regimes[1] != signals.RegimeGeometry || covered < bounds*94/100 {
		t.Errorf("regimes %v; %d of %d bounds held", regimes, covered, bounds)
	}
}

func TestTheEnvelopeHoldsItsCoverageUnderAnyErrors(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	for name, draw := range map[string]func(k int) float64{
		"log-normal":  func(int) float64 { return math.Exp(0.2 * random.NormFloat64()) },
		"heavy tails": func(int) float64 { return math.Pow(random.Float64(), -0.2) },
		"drifting":    func(k int) float64 { return math.Exp(3*math.Sin(float64(k)/200) + 0.1*random.NormFloat64()) },
	} {
		var envelope es.Envelope
		covered, tight := 0, 0
		for k := range 3000 {
			measured, bound := 5*draw(k), 2*envelope.Factor()
			envelope.Add(2, measured)
			if measured <= bound {
				covered++
			}
			if bound < 2*measured {
				tight++
			}
		}
		if covered < 2850 || tight < 1500 {
			t.Errorf("%s: of 3000, %d were covered, and %d bounds were under twice the measurement", name, covered, tight)
		}
	}
}
