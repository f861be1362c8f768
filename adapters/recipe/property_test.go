package recipe_test

import (
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

func anyObservation(t *rapid.T, size int, wild bool) chain.Observation {
	magnitude := rapid.Float64Range(0.5, 2)
	if wild {
		magnitude = rapid.OneOf(magnitude, rapid.Float64Min(0), rapid.SampledFrom([]float64{
			0, math.SmallestNonzeroFloat64, 1e-100, chain.MaxMagnitude, math.Inf(1), math.NaN(),
		}))
	}
	positive := func() float64 { return magnitude.Draw(t, "magnitude") }
	signed := func() float64 { return positive() * float64(rapid.IntRange(-1, 1).Draw(t, "sign")) }
	maybe := func(x float64) chain.Value {
		if rapid.Bool().Draw(t, "known") {
			return chain.Known(x)
		}
		return chain.Value{}
	}
	return chain.Observation{
		Loss: signed(), BatchSize: size, GradNormSq: positive(), MetricGradNormSq: maybe(positive()),
		Parts: size, PartNormSq: maybe(float64(size) * positive()), DistanceSq: maybe(positive()), WeightNormSq: maybe(positive()),
		Probe:    chain.Probe{Curvature: signed(), StepNormSq: positive(), Cross: maybe(signed()), DifferenceSq: maybe(positive())},
		KeptLoss: maybe(signed()), CanGoBack: true,
		OwnStepSize: chain.Known(rapid.Float64Range(0, math.MaxFloat64).Draw(t, "own")),
	}
}

func TestAnyObservationsGiveASafeDecision(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, err := recipe.New(recipe.Options{Mode: rapid.SampledFrom([]recipe.Mode{recipe.Auto, recipe.Guard}).Draw(t, "mode")})
		if err != nil {
			t.Fatal(err)
		}
		c.Warnings = nil
		optimizer := rapid.SampledFrom([]chain.Optimizer{{}, {Momentum: 0.99}, {Momentum: 0.9, Dampening: 0.9, Preconditioned: true}}).Draw(t, "optimizer")
		first, budget := rapid.IntRange(1, 64).Draw(t, "batch"), rapid.Int64Range(0, 1e6).Draw(t, "budget")
		size, wildEvery := first, rapid.IntRange(1, 40).Draw(t, "wild every")
		for k := range 200 {
			o := anyObservation(t, size, k%wildEvery == 0)
			o.Optimizer, o.Budget = optimizer, budget
			d, err := c.Step(&o)
			if err != nil || c.Err() != nil {
				t.Fatal(err, c.Err())
			}
			limit := c.Last().Signals.Number(signals.StepCap).Or(math.MaxFloat64)
			if !(d.StepSize >= 0 && d.StepSize <= limit) || d.BatchSize < first || d.BatchSize > 16*first {
				t.Fatalf("step %d: %+v under a cap of %g", k, d, limit)
			}
			size = d.BatchSize
		}
		if _, err := c.Save(); err != nil {
			t.Fatal(err)
		}
	})
}
