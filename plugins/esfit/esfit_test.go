package esfit_test

import (
	"encoding/base64"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/esfit"
	"github.com/estune/estune/plugins/progress"
	"github.com/estune/estune/plugins/regime"
)

type failer interface{ Fatal(...any) }

// monitor is a chain of the fit with the plugins on either side of it.
type monitor struct {
	*chain.Chain
	t failer
}

func newMonitor(t failer, settings esfit.Settings) monitor {
	fit, err := esfit.New(settings)
	if err != nil {
		t.Fatal(err)
	}
	c, err := chain.New(progress.New(), fit, regime.New())
	if err != nil {
		t.Fatal(err)
	}
	return monitor{c, t}
}

func (m monitor) see(o chain.Observation) {
	if _, err := m.Step(&o); err != nil || m.Err() != nil {
		m.t.Fatal(err, m.Err())
	}
}

func (m monitor) read(s chain.Number) float64 { return m.Last().Signals.Number(s).Or(math.NaN()) }
func (m monitor) regime() string              { return m.Last().Signals.Label(signals.Regime) }

// record trains on the known-answer problem with per-sample norms on every step.
func record(p *estest.Problem, steps, batch int) (run []chain.Observation) {
	for range steps {
		o, grad := p.Observe(batch, chain.MeasureNoise)
		p.Update(0.02, grad)
		run = append(run, o)
	}
	return run
}

// sampled is a step of 32 samples whose noise sample is exactly as given.
func sampled(loss, grad, noise float64) chain.Observation {
	return chain.Observation{Loss: loss, BatchSize: 32, GradNormSq: max(0, grad+noise/32), GradVariance: chain.Known(noise / 32)}
}

func near(a, b, tolerance float64) bool {
	return math.Abs(a-b) <= tolerance*max(math.Abs(a), math.Abs(b))
}

func TestTheKnownAnswerSurvivesBatchGrowth(t *testing.T) {
	p := estest.New(1)
	m := newMonitor(t, esfit.Settings{FStar: new(p.FStar())})
	for _, batch := range []int{32, 64, 128} {
		for _, o := range record(p, 400, batch) {
			m.see(o)
		}
		truth := p.Constants().ForBatch(float64(batch))
		for _, c := range []struct {
			want            float64
			low, best, high chain.Number
		}{{truth.A, signals.ALow, signals.A, signals.AHigh}, {truth.B, signals.B, signals.BFit, signals.BHigh}, {truth.C, signals.CLow, signals.C, signals.CHigh}} {
			// One run misses a 90% interval now and then, but not by half its width again.
			if width := m.read(c.high) - m.read(c.low); !(math.Abs(m.read(c.best)-c.want) < width) || batch == 128 && width > c.want/4 {
				t.Errorf("batch %d: %s is %g, in an interval of width %g; want %g", batch, c.best.Name(), m.read(c.best), width, c.want)
			}
		}
	}
}

func TestScalingOrShiftingTheLossChangesOnlyUnits(t *testing.T) {
	for _, c := range []struct{ factor, offset float64 }{{1000, 0}, {1e-20, 0}, {1, 500}, {3, -40}} {
		plain, changed := newMonitor(t, esfit.Settings{}), newMonitor(t, esfit.Settings{})
		square := c.factor * c.factor
		for step, o := range record(estest.New(2), 1000, 16) {
			plain.see(o)
			o.Loss, o.GradNormSq, o.PartNormSq = c.factor*o.Loss+c.offset, square*o.GradNormSq, chain.Known(square*o.PartNormSq.Or(0))
			changed.see(o)
			// The weights stay where they were, so G and the noise take the factor squared, and δ the factor.
			units := map[chain.Number]float64{signals.B: 1, signals.BFit: 1, signals.NoiseScale: 1}
			// That a loss has never been negative limits its gap, so an offset may move noise between A's term and C.
			if c.offset == 0 {
				units[signals.A], units[signals.C], units[signals.Envelope], units[signals.LossGap] = c.factor, square, square, c.factor
			}
			for s, unit := range units {
				if got, want := changed.read(s)/unit, plain.read(s); !(math.Abs(got-want) <= 1e-6*(1+want)) || c.offset == 0 && plain.regime() != changed.regime() {
					t.Fatalf("%+v, step %d: %s is %g, want %g; regimes %s and %s", c, step, s.Name(), got, want, changed.regime(), plain.regime())
				}
			}
		}
	}
}

func TestAZeroGradientGivesAFiniteNoiseScale(t *testing.T) {
	p, m := estest.NewWith(3, []float64{1, 1, 1, 1}, 1, make([]float64, 4)), newMonitor(t, esfit.Settings{})
	for step := range 2000 {
		o, _ := p.Observe(16, chain.MeasureNoise)
		m.see(o)
		if scale := m.read(signals.NoiseScale); step > 100 && !(scale > 16 && scale < 1e5) || m.read(signals.B) > 1.05 {
			t.Fatalf("step %d: noise scale %g, B %g", step, scale, m.read(signals.B))
		}
	}
	if grad := m.read(signals.FullGradNormSq); grad > 0.05 {
		t.Errorf("G is %g under a noise of 4", grad)
	}
}

func TestTheNoiseScaleMatchesTheTruth(t *testing.T) {
	p, m := estest.New(4), newMonitor(t, esfit.Settings{})
	for range 1500 {
		o, _ := p.Observe(32, chain.MeasureNoise)
		m.see(o)
	}
	loss, grad := p.Exact()
	if got, want := m.read(signals.NoiseScale), p.Constants().SecondMoment(loss-p.FStar(), grad)/grad-1; !near(got, want, 0.1) {
		t.Errorf("the noise scale is %g, want %g", got, want)
	}
}

// A network that sharpens has G and its noise rise together as the loss falls. That is no evidence for B.
func TestASharedTrendIsNotChargedToB(t *testing.T) {
	for _, interval := range []int{1, 20} {
		random, m := rand.New(rand.NewPCG(5, 6)), newMonitor(t, esfit.Settings{})
		var bs []float64
		for step := range 3000 {
			x := float64(step) / 3000
			sharpness := 1 + 9*x
			o := sampled(2-1.5*x+0.1*random.NormFloat64(), sharpness*(1+0.5*random.NormFloat64()), 200*sharpness*math.Exp(0.2*random.NormFloat64()))
			if step%interval != 0 {
				o.GradVariance = chain.Value{}
			}
			m.see(o)
			bs = append(bs, m.read(signals.B))
		}
		// Charging it all to G would give 1 + 200/32.
		if slices.Sort(bs); bs[len(bs)*9/10] > 1.2 {
			t.Errorf("samples every %d steps: B is over %g on a tenth of the steps", interval, bs[len(bs)*9/10])
		}
	}
}

func TestEstimatesRecoverFromASpikeAndFromAShift(t *testing.T) {
	random, m := rand.New(rand.NewPCG(7, 8)), newMonitor(t, esfit.Settings{})
	run := func(steps int, loss, grad, noise float64) {
		for range steps {
			m.see(sampled(loss+0.1*random.NormFloat64(), grad*(1+0.3*random.NormFloat64()), noise*(1+0.1*random.NormFloat64())))
		}
	}
	expect := func(when string, grad, noise float64) {
		headroom := m.read(signals.Envelope) / (grad + noise/32)
		if !near(m.read(signals.NoiseScale), noise/grad, 0.2) || headroom < 1 || headroom > 4 || m.read(signals.B) > 1.2 {
			t.Errorf("%s: noise scale %g, envelope %g times the mean, B %g", when, m.read(signals.NoiseScale), headroom, m.read(signals.B))
		}
	}
	run(3000, 1, 1, 100)
	run(2, 1e6, 1e12, 1e12)
	run(300, 1, 1, 100)
	expect("after a spike", 1, 100)
	run(3000, 3, 10, 5000)
	expect("after a rise", 10, 5000)
	if fitted := m.read(signals.FittedSecondMoment); !near(fitted, 10+5000.0/32, 0.1) {
		t.Errorf("after a rise the fitted second moment is %g", fitted)
	}
	run(3000, 0.5, 0.1, 2)
	expect("after a fall", 0.1, 2)
}

func TestTheGapIsOfTheSizeOfWhatTheLossHasLeftToGain(t *testing.T) {
	for name, c := range map[string]struct {
		gap           func(k float64) float64
		floor, jitter float64
	}{
		"a power law":    {func(k float64) float64 { return 100 / (k + 1) }, 3, 0.02},
		"an exponential": {func(k float64) float64 { return 5 * math.Exp(-k/300) }, -2, 0.02},
		// Its slope is ten times itself, and no more than itself can go.
		"a fall to zero": {func(k float64) float64 { return math.Exp(-k / 100) }, 0, 0},
		// What never levels off is credited with about its fall in a run four times as long, which is ln 4.
		"a logarithm": {func(k float64) float64 { return math.Log(4000 / (k + 1)) }, 10, 0.02},
	} {
		random, m := rand.New(rand.NewPCG(1, 2)), newMonitor(t, esfit.Settings{})
		for k := range 1000 {
			m.see(sampled(c.floor+c.gap(float64(k))+c.jitter*random.NormFloat64(), 1, 100*(1+0.1*random.NormFloat64())))
		}
		// The fit is up to 50 steps old, and of a mean over the 20 before that.
		if got := m.read(signals.LossGap); got < c.gap(1000)/3 || got > 3.5*c.gap(930) {
			t.Errorf("%s: the gap is %g, want %g", name, got, c.gap(1000))
		}
	}
}

// The state is as the first release saved it, with one row.
func TestAReleasedStateRestartsTheFitAndKeepsItsSignalsUntilThen(t *testing.T) {
	const released = `{"online":{"trail":{"mean":{"f":1,"G":1,"y":9,"w":0},"last":10,"jitter":0,"rows":1},"level":{"grad":0.1,"noise":0.9,"samples":1},` +
		`"rows":[{"f":1,"G":1,"y":9,"w":1}],"opened_at":1,"fitted_at":1},"envelope":{"count":1},"batch":32,"expected":1,"waiting":3,"missed":0}`
	saved := fmt.Sprintf(`{"format":1,"progress":{"steps":500,"samples":16000},"plugins":{`+
		`"esfit":{"version":1,"state":%q,"numbers":{"noise_scale":9,"B":1}},"regime":{"version":1,"state":%q,"labels":{"regime":"geometry"}}}}`,
		base64.StdEncoding.EncodeToString([]byte(released)), base64.StdEncoding.EncodeToString([]byte(`{"regime":"geometry","candidate":"geometry","since":253}`)))
	m := newMonitor(t, esfit.Settings{})
	if err := m.Restore([]byte(saved)); err != nil {
		t.Fatal(err)
	}
	if m.see(chain.Observation{Loss: 1, BatchSize: 32, GradNormSq: 1}); m.read(signals.NoiseScale) != 9 || len(m.Last().Events) > 0 {
		t.Errorf("the noise scale is %g, with the events %v", m.read(signals.NoiseScale), m.Last().Events)
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		m.see(sampled(1+0.1*random.NormFloat64(), 1+0.3*random.NormFloat64(), 100*(1+0.1*random.NormFloat64())))
	}
	if !near(m.read(signals.NoiseScale), 100, 0.2) || m.regime() != signals.RegimeBaseline {
		t.Errorf("later the noise scale is %g, and the regime %s", m.read(signals.NoiseScale), m.regime())
	}
}

func TestRequests(t *testing.T) {
	for name, c := range map[string]struct {
		settings              esfit.Settings
		answers, volunteers   chain.Measure
		least, most, warnings int
	}{
		"probes supply samples": {volunteers: chain.MeasureProbe},
		"only on request":       {answers: chain.MeasureNoise, least: 15, most: 30},
		"at an interval":        {settings: esfit.Settings{Interval: 10}, answers: chain.MeasureNoise, volunteers: chain.MeasureProbe, least: 100, most: 100},
		"never a sample":        {least: 8, most: 15, warnings: 1},
	} {
		p, m := estest.New(5), newMonitor(t, c.settings)
		requests, warnings, next := 0, 0, 0
		for step := range 1000 {
			if m.Measure().Has(chain.MeasureNoise) {
				requests++
			}
			measure := m.Measure() & c.answers
			if step == next {
				measure, next = measure|c.volunteers, step+min(100, 1+step/6)
			}
			o, grad := p.Observe(8, measure)
			m.see(o)
			p.Update(0.02, grad)
			warnings += len(m.Last().Events)
			if known := m.Last().Signals.Number(signals.NoiseScale).IsKnown() && m.regime() != ""; step > 5 && known == (c.warnings > 0) {
				t.Fatalf("%s: at step %d the estimates are known: %v", name, step, known)
			}
		}
		if requests < c.least || requests > c.most || warnings != c.warnings {
			t.Errorf("%s: %d requests and %d events", name, requests, warnings)
		}
	}
}

func TestAnyObservationsGiveOrderedEstimatesThatResumeExactly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.OneOf(rapid.Float64Range(0, 10), rapid.SampledFrom([]float64{0, 1, 1e-320, 1e-160, 1e-140, 1e140, 1e300}))
		m, resumed := newMonitor(t, esfit.Settings{}), newMonitor(t, esfit.Settings{})
		steps := rapid.IntRange(1, 80).Draw(t, "steps")
		for step := range steps {
			o := chain.Observation{
				Loss: size.Draw(t, "loss") - size.Draw(t, "offset"), BatchSize: rapid.IntRange(2, 9).Draw(t, "batch"), Population: 8,
				GradNormSq: size.Draw(t, "norm"), Parts: 2, PartNormSq: chain.Known(size.Draw(t, "parts")),
			}
			if step == steps/2 {
				state, err := m.Save()
				if err != nil || resumed.Restore(state) != nil {
					t.Fatal("the state cannot be saved and restored: ", err)
				}
			}
			if m.see(o); step >= steps/2 {
				if resumed.see(o); !slices.Equal(slices.Collect(m.Last().Signals.All()), slices.Collect(resumed.Last().Signals.All())) {
					t.Fatal("the resumed run differs")
				}
			}
			for _, order := range [][]float64{
				{0, m.read(signals.ALow), m.read(signals.A), m.read(signals.AHigh)},
				{1, m.read(signals.B), m.read(signals.BFit), m.read(signals.BHigh)},
				{0, m.read(signals.CLow), m.read(signals.C), m.read(signals.CHigh)},
				{0, m.read(signals.Shares[0].Low), m.read(signals.Shares[0].Best), m.read(signals.Shares[0].High), 1},
				{0, m.read(signals.Shares[2].Low), m.read(signals.Shares[2].Best), m.read(signals.Shares[2].High), 1},
				{0, m.read(signals.LossGap)}, {0, m.read(signals.NoiseScale)}, {0, m.read(signals.FullGradNormSq)},
			} {
				if !slices.IsSorted(slices.DeleteFunc(order, math.IsNaN)) {
					t.Fatal("out of order: ", order)
				}
			}
		}
	})
}

func TestAStepAllocatesNothing(t *testing.T) {
	run, m := record(estest.New(6), 2000, 8), newMonitor(t, esfit.Settings{})
	if allocations := testing.AllocsPerRun(5, func() {
		for i := range run {
			_, _ = m.Step(&run[i])
		}
	}); allocations > 0 {
		t.Errorf("%g allocations in %d steps", allocations, len(run))
	}
}

// BenchmarkStep has a noise sample on every step. The fit and the regime cost the difference from "without".
func BenchmarkStep(b *testing.B) {
	p := estest.New(7)
	run := record(p, 1<<12, 8)
	without := func() *chain.Chain { c, _ := chain.New(progress.New()); return c }
	with := func() *chain.Chain { return newMonitor(b, esfit.Settings{}).Chain }
	for _, c := range []struct {
		name  string
		build func() *chain.Chain
		steps int
	}{{"without", without, math.MaxInt}, {"long run", with, math.MaxInt}, {"runs of 1000", with, 1000}} {
		b.Run(c.name, func(b *testing.B) {
			var steps *chain.Chain
			for k := 0; b.Loop(); k++ {
				i := k % c.steps
				if i == 0 {
					steps = c.build()
				} else if i >= len(run) {
					i = len(run)/2 + i%(len(run)/2)
				}
				_, _ = steps.Step(&run[i])
			}
		})
	}
}

// Near its minimum the known-answer problem has only the G that its steps stir up, so the noise scale rises as they decay.
func TestTheNoiseScaleKeepsUpWithTheDecayFromRareProbes(t *testing.T) {
	const steps, seeds = 1000, 15
	curvatures := slices.Repeat([]float64{1}, 50)
	var ratios []float64
	for seed := range uint64(seeds) {
		p, m := estest.NewWith(seed, curvatures, 1, make([]float64, 50)), newMonitor(t, esfit.Settings{})
		for step := range steps * 95 / 100 {
			var measure chain.Measure
			if step%50 == 1 {
				measure = chain.MeasureProbe
			}
			o, grad := p.Observe(16, measure)
			rate := 0.3 * min(1, 2*(1-float64(step)/steps))
			o.OwnStepSize = chain.Known(rate)
			m.see(o)
			p.Update(rate, grad)
		}
		loss, grad := p.Exact()
		ratios = append(ratios, m.read(signals.NoiseScale)/(p.Constants().SecondMoment(loss-p.FStar(), grad)/grad-1))
	}
	if slices.Sort(ratios); !near(ratios[seeds/2], 1, 0.5) {
		t.Errorf("the noise scale is %g times the truth in the median", ratios[seeds/2])
	}
}
