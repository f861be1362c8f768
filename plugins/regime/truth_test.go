package regime_test

import (
	"flag"
	"math"
	"slices"
	"testing"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

var full = flag.Bool("full", false, "run all sizes and seeds, for the figures of docs/fit.md")

const steps, settling = 1500, 200

// follow trains with f* not given, and returns each step's named and true regime.
func follow(t *testing.T, p problem, from source, seed uint64) (named, truth []string) {
	options := recipe.Options{Mode: recipe.Monitor}
	if p.fall == 0 {
		options.Mode = recipe.Auto
	}
	c, err := recipe.New(options)
	if err != nil {
		t.Fatal(err)
	}
	c.Warnings = nil
	run := newTrainer(p, seed)
	for step := range steps {
		terms := run.terms()
		o := run.observe(step, from, p.fall == 0 && c.Measure().Has(chain.MeasureProbe))
		rate := p.fall / 2 / steps
		if p.isCosine {
			rate *= 1 + math.Cos(math.Pi*float64(step)/steps)
		}
		o.OwnStepSize, o.Budget = chain.Known(rate), int64(steps*p.batch)
		d, err := c.Step(&o)
		if err != nil || c.Err() != nil {
			t.Fatal(err, c.Err())
		}
		run.update(d.StepSize)
		named = append(named, c.Last().Signals.Label(signals.Regime))
		truth = append(truth, signals.Shares[slices.Index(terms[:], slices.Max(terms[:]))].Regime)
	}
	return named, truth
}

// sized gives a kind of noise its sizes: the first in a quick run, and all with three seeds in a full one.
func sized(n noise, sizes []problem, each func(p problem, seed uint64)) {
	seeds := uint64(3)
	if !*full {
		sizes, seeds = sizes[:1], 1
	}
	for _, p := range sizes {
		for seed := range seeds {
			p.noise = n
			each(p, seed)
		}
	}
}

var (
	sizes = []problem{
		{width: 20, batch: 16, decay: 1, fall: 60},
		{width: 5, batch: 32, fall: 20, offset: 7},
		{width: 20, batch: 64, fall: 20},
		{width: 100, batch: 8, decay: 0.5, fall: 60, offset: -3},
	}
	// The fit was not adjusted to these sizes, nor to dropout.
	unseenSizes = []problem{
		{width: 10, batch: 8, decay: 2, fall: 200, offset: 1},
		{width: 50, batch: 32, decay: 0.25, fall: 100},
		{width: 3, batch: 128, decay: 1, fall: 40, offset: -50},
	}
	cosine    = []problem{{width: 20, batch: 16, decay: 0.5, fall: 40, isCosine: true}, {width: 10, batch: 8, fall: 15, offset: 3, isCosine: true}}
	automatic = []problem{{width: 30, batch: 16, decay: 2}, {width: 60, batch: 8, decay: 1.5, offset: 2}}
)

// score counts the steps after the first by the regime that they were given, and under "right" and "wrong".
func score(t *testing.T, kinds []noise, sizes []problem, from source) (shares map[string]float64) {
	shares, all := map[string]float64{}, 0.0
	for _, kind := range kinds {
		sized(kind, sizes, func(p problem, seed uint64) {
			named, truth := follow(t, p, from, seed)
			for step := settling; step < steps; step++ {
				all++
				shares[named[step]]++
				if named[step] == truth[step] {
					shares["right"]++
				} else if named[step] != signals.RegimeUndetermined {
					shares["wrong"]++
				}
			}
		})
	}
	for name := range shares {
		shares[name] /= all
	}
	t.Logf("from %s: right on %.1f%% of the steps, wrong on %.1f%%", from, 100*shares["right"], 100*shares["wrong"])
	return shares
}

func TestTheTermThatHoldsTheNoiseIsNamed(t *testing.T) {
	exact, noisy := noise{inputs: true}, noise{inputs: true, labels: 20}
	for _, c := range []struct {
		name  string
		kinds []noise
		sizes []problem
	}{
		{"suboptimality", []noise{exact}, sizes},
		{"geometry", []noise{{factor: 3}}, sizes},
		{"baseline", []noise{noisy, {tilt: 1}}, sizes},
		{"unseen suboptimality", []noise{exact}, unseenSizes},
		{"unseen geometry", []noise{{dropout: 2}}, unseenSizes},
		{"unseen baseline", []noise{{inputs: true, labels: 5}}, unseenSizes},
	} {
		t.Run(c.name, func(t *testing.T) {
			for from, mostWrong := range map[source]float64{perSample: 0.02, microBatches: 0.02, probes: 0.05} {
				if shares := score(t, c.kinds, c.sizes, from); shares["right"] < 0.9 || shares["wrong"] > mostWrong {
					t.Fail()
				}
			}
		})
	}
}

func TestALossThatLevelsOffAsItsStepDecaysIsNoBaseline(t *testing.T) {
	for name, kind := range map[string]noise{"suboptimality": {inputs: true}, "geometry": {dropout: 2}, "baseline": {inputs: true, labels: 20}} {
		t.Run(name, func(t *testing.T) {
			for _, from := range []source{perSample, microBatches, probes} {
				if score(t, []noise{kind}, cosine, from)["right"] < 0.9 {
					t.Fail()
				}
			}
		})
	}
}

// The automatic step takes a problem whose noise vanishes to the edge of stability, where G bursts by orders.
func TestTheRegimeIsMostlyRightUnderTheAutomaticStep(t *testing.T) {
	if !*full {
		t.Skip("single runs differ too much; it needs -full")
	}
	for name, kinds := range map[string][]noise{
		"suboptimality": {{inputs: true}}, "geometry": {{factor: 3}, {dropout: 2}}, "baseline": {{inputs: true, labels: 20}, {tilt: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			for _, from := range []source{perSample, microBatches, probes} {
				if score(t, kinds, automatic, from)["right"] < 0.5 {
					t.Fail()
				}
			}
		})
	}
}

// With no sign of A in the batches' losses, only a G that departs from δ could tell the two apart.
func TestNoiseInjectedInProportionToTheGapIsNotTakenForABaseline(t *testing.T) {
	if shares := score(t, []noise{{injected: 50}}, unseenSizes[1:], perSample); shares[signals.RegimeBaseline] > 0.1 {
		t.Error(shares)
	}
}

func TestAChangeOfRegimeIsLoggedWithinATenthOfTheRun(t *testing.T) {
	// The first size never gets as far as the baseline.
	for _, c := range []struct {
		name string
		noise
	}{
		{"suboptimality to baseline", noise{inputs: true, labels: 0.15}},
		{"geometry to baseline", noise{factor: 3, tilt: 0.03}},
	} {
		for _, from := range []source{perSample, microBatches, probes} {
			var delays []float64
			sized(c.noise, sizes[1:], func(p problem, seed uint64) {
				named, truth := follow(t, p, from, seed)
				// The truth may pass back and forth, so a change is dated by the number of steps before the baseline.
				delay := 0.0
				for step := settling; step < steps; step++ {
					if named[step] != signals.RegimeBaseline {
						delay++
					}
					if truth[step] != signals.RegimeBaseline {
						delay--
					}
				}
				delays = append(delays, math.Abs(delay)/steps)
			})
			slices.Sort(delays)
			late := len(delays) - 1
			t.Logf("%s, from %s: off by %.1f%% of the run in the median, and %.1f%% at most", c.name, from, 100*delays[len(delays)/2], 100*delays[late])
			if delays[len(delays)/2] > 0.1 || delays[late] > 0.25 {
				t.Fail()
			}
		}
	}
}
