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
	"github.com/estune/estune/plugins/esfit"
)

// regimes lists the regimes that a run passes through after its first steps, but for undetermined, and counts all its changes.
func regimes(t *testing.T, settings esfit.Settings, steps int, observe func(step int) chain.Observation) (named []string, changes int) {
	options := recipe.Options{Mode: recipe.Monitor}
	options.Settings.ESFit = settings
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
		if now := c.Last().Signals.Label(signals.Regime); step >= settling && now != current {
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
			named, changes := regimes(t, esfit.Settings{FStar: fStar}, 5000, func(int) chain.Observation {
				o, grad := p.Observe(32, chain.MeasureNoise)
				p.Update(0.02, grad)
				return o
			})
			// An f* that is estimated can take the change back once.
			want := []string{signals.RegimeSuboptimality, signals.RegimeBaseline}
			isDirect, isRepeated := slices.Equal(named, want) && changes <= 3, slices.Equal(named, slices.Repeat(want, 2)) && changes == 4
			if !isDirect && (fStar != nil || !isRepeated) {
				t.Errorf("seed %d, f* given %v: %v in %d changes", seed, fStar != nil, named, changes)
			}
		}
	}
}

// At first the even split passes for a baseline, as G has yet to be seen to take any noise with it.
func TestNoiseThatFollowsGIsGeometryAndAnEvenSplitEndsUndetermined(t *testing.T) {
	for _, c := range []struct {
		a, b, c float64
		first   string
		changes int
	}{{0.1, 50, 1, signals.RegimeGeometry, 1}, {10, 20, 20, signals.RegimeBaseline, 2}} {
		random := rand.New(rand.NewPCG(1, 2))
		// The short memory keeps the rows well under the period of G.
		named, changes := regimes(t, esfit.Settings{FStar: new(0.0), Memory: 1500}, 3000, func(step int) chain.Observation {
			gap, grad := 1+0.3*math.Sin(float64(step)/170), 1+0.3*math.Sin(float64(step)/110)
			gap *= 1 + 0.2*random.NormFloat64() // Batches differ in their loss, and in their noise with it.
			variance := (2*c.a*gap + c.b*grad + c.c) / 32 * (1 + 0.1*random.NormFloat64())
			return chain.Observation{Loss: gap, BatchSize: 32, GradNormSq: grad*(1+0.1*random.NormFloat64()) + variance, GradVariance: chain.Known(variance)}
		})
		if !slices.Equal(named, []string{c.first}) || changes != c.changes {
			t.Errorf("%+v: %v in %d changes", c, named, changes)
		}
	}
}
