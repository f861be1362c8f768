package regime_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/regime"
)

// regimes lists the regimes that a run passes through, but for undetermined, and counts all its changes.
func regimes(t *testing.T, fStar *float64, steps int, observe func(step int) chain.Observation) (named []string, changes int) {
	options := recipe.Options{Mode: recipe.Monitor}
	options.Settings.ESFit.FStar = fStar
	c, err := recipe.New(options)
	if err != nil {
		t.Fatal(err)
	}
	current := signals.RegimeUndetermined
	for step := range steps {
		o := observe(step)
		if _, err := c.Step(&o); err != nil {
			t.Fatal(err)
		}
		if now := c.Last().Signals.Label(signals.Regime); now != current {
			current, changes = now, changes+1
			if now != signals.RegimeUndetermined {
				named = append(named, now)
			}
		}
	}
	return slices.Compact(named), changes
}

func TestTheKnownAnswerGoesFromSuboptimalityToBaselineWithoutFlicker(t *testing.T) {
	for seed := range uint64(10) {
		for _, fStar := range []*float64{new(estest.New(seed).FStar()), nil} {
			p := estest.New(seed)
			named, changes := regimes(t, fStar, 5000, func(int) chain.Observation {
				o, grad := p.Observe(32, chain.MeasureNoise)
				p.Update(0.02, grad)
				return o
			})
			if !slices.Equal(named, []string{signals.RegimeSuboptimality, signals.RegimeBaseline}) || changes > 3 {
				t.Errorf("seed %d, f* given %v: %v in %d changes", seed, fStar != nil, named, changes)
			}
		}
	}
}

func TestNoiseThatFollowsGIsGeometryAndAnEvenSplitIsUndetermined(t *testing.T) {
	for _, c := range []struct {
		a, b, c float64
		want    []string
	}{{0.1, 50, 1, []string{signals.RegimeGeometry}}, {10, 20, 20, nil}} {
		random := rand.New(rand.NewPCG(1, 2))
		named, changes := regimes(t, new(0.0), 3000, func(step int) chain.Observation {
			gap, grad := 1+0.3*math.Sin(float64(step)/170), 1+0.3*math.Sin(float64(step)/110)
			variance := (2*c.a*gap + c.b*grad + c.c) / 32 * (1 + 0.1*random.NormFloat64())
			return chain.Observation{Loss: gap, BatchSize: 32, GradNormSq: grad*(1+0.1*random.NormFloat64()) + variance, GradVariance: chain.Known(variance)}
		})
		if !slices.Equal(named, c.want) || changes > 1 {
			t.Errorf("%+v: %v in %d changes", c, named, changes)
		}
	}
}

func TestARivalWithNoUpperLimitIsNotRuledOut(t *testing.T) {
	for want, bHigh := range map[string]chain.Value{signals.RegimeBaseline: chain.Known(1.1), signals.RegimeUndetermined: {}} {
		in := chain.Input{}
		for signal, x := range map[chain.Number]float64{
			signals.AHigh: 0.1, signals.B: 1, signals.BFit: 1, signals.C: 1, signals.CHigh: 2, signals.FullGradNormSq: 1, signals.LossMean: 1,
		} {
			in.Signals.Put(chain.Reading{Signal: signal, Number: chain.Known(x)})
		}
		in.Signals.Put(chain.Reading{Signal: signals.BHigh, Number: bHigh})
		plugin := regime.New()
		for ; in.Step < 1000; in.Step++ {
			if err := plugin.Step(&in, &chain.Output{}); err != nil {
				t.Fatal(err)
			}
		}
		if got := plugin.State.Regime; got != want {
			t.Errorf("with B's upper limit %v the regime is %s, want %s", bHigh, got, want)
		}
	}
}
