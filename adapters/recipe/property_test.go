package recipe_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

func anyMagnitude(wild bool) *rapid.Generator[float64] {
	usual := rapid.Float64Range(0.5, 2)
	if !wild {
		return usual
	}
	return rapid.OneOf(usual, rapid.Float64Min(0), rapid.SampledFrom([]float64{
		0, math.SmallestNonzeroFloat64, 1e-100, 1e-30, 1e30, chain.MaxMagnitude, math.Inf(1), math.NaN(),
	}))
}

func anyObservation(t *rapid.T, size int, wild bool) chain.Observation {
	magnitude := anyMagnitude(wild)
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

// sample is the weights of an optimizer that is measured. They move by speed times the step of SGD.
type sample struct {
	raw    chain.Raw
	speed  float64
	random *rand.Rand
}

func (s *sample) fill(values chain.Floats, scale float64) {
	for i := range values {
		values[i] = scale * s.random.NormFloat64()
	}
}

func (s *sample) draw(t *rapid.T, wild bool) chain.Raw {
	r, magnitude := &s.raw, anyMagnitude(wild)
	if r.Size == 0 || wild && rapid.IntRange(0, 3).Draw(t, "new weights") == 0 {
		r.Size = rapid.SampledFrom([]int64{3, 3, 3, 1, 2, 40}).Draw(t, "size")
		r.Weights, r.Grad = make(chain.Floats, r.Size), make(chain.Floats, r.Size)
		s.fill(r.Weights, magnitude.Draw(t, "weights"))
	}
	s.fill(r.Grad, magnitude.Draw(t, "gradient"))
	if wild {
		r.Grad[0] = magnitude.Draw(t, "one gradient")
	}
	return chain.Raw{Size: r.Size, Weights: slices.Clone(r.Weights), Grad: slices.Clone(r.Grad)}
}

func (s *sample) update(d chain.Decision) {
	if d.Skip {
		return
	}
	for i, g := range s.raw.Grad {
		s.raw.Weights[i] -= s.speed * d.StepSize * g
	}
}

func quietChain(t *rapid.T, mode recipe.Mode) *chain.Chain {
	c, err := recipe.New(recipe.Options{Mode: mode})
	if err != nil {
		t.Fatal(err)
	}
	c.Warnings = nil
	return c
}

func save(t *rapid.T, c *chain.Chain) []byte {
	state, err := c.Save()
	if err != nil {
		t.Fatal(err)
	}
	return state
}

// checkCap requires a cap wherever L is known, at or below the optimizer's limit of stability.
func checkCap(t *rapid.T, in *chain.Input) {
	smoothness, ok := in.Signals.Number(signals.L).Get()
	if !ok || in.Decision.Skip {
		return
	}
	limit, ok := in.Signals.Number(signals.StepCap).Get()
	if !ok || in.Decision.StepSize > limit || limit > in.Update().StabilityLimit()/smoothness {
		t.Fatalf("step %d: %+v, with L = %g and a cap of %v", in.Step, in.Decision, smoothness, in.Signals.Number(signals.StepCap))
	}
}

func TestAnyObservationsGiveASafeDecisionAndAnExactResume(t *testing.T) {
	capped := 0
	rapid.Check(t, func(t *rapid.T) {
		mode := rapid.SampledFrom([]recipe.Mode{recipe.Auto, recipe.Guard}).Draw(t, "mode")
		c, resumed := quietChain(t, mode), quietChain(t, mode)
		optimizer := rapid.SampledFrom([]chain.Optimizer{
			{Measured: true}, {Measured: true}, {}, {Momentum: 0.99}, {Momentum: 0.9, Dampening: 0.9, Preconditioned: true},
		}).Draw(t, "optimizer")
		weights := sample{speed: rapid.SampledFrom([]float64{1, 0, -1, 1e-30, 1e30}).Draw(t, "speed"), random: rand.New(rand.NewPCG(1, 1))}
		first, budget := rapid.IntRange(1, 64).Draw(t, "batch"), rapid.Int64Range(0, 1e6).Draw(t, "budget")
		size, wildEvery := first, rapid.IntRange(1, 40).Draw(t, "wild every")
		clips, resumeAt := rapid.Bool().Draw(t, "clips"), rapid.IntRange(0, 199).Draw(t, "resume at")
		averages := first%2 == 0
		for k := range 200 {
			wild := k%wildEvery == 0
			// A step that is wild in every part is nearly always skipped, so the sample is mostly wild alone.
			o := anyObservation(t, size, wild && (!optimizer.Measured || rapid.IntRange(0, 3).Draw(t, "all wild") == 0))
			if o.Optimizer, o.Budget = optimizer, budget; optimizer.Measured {
				o.Raw = weights.draw(t, wild)
			}
			if o.CanAverage = averages; clips {
				o.Raw.Clipping = anyMagnitude(wild).Draw(t, "clipping")
			}
			if k == resumeAt {
				if err := resumed.Restore(save(t, c)); err != nil {
					t.Fatal(err)
				}
			}
			d, err := c.Step(&o)
			if err != nil || c.Err() != nil {
				t.Fatal(err, c.Err())
			}
			if !(d.StepSize >= 0 && chain.IsFinite(d.StepSize)) || d.BatchSize < first || d.BatchSize > 16*first {
				t.Fatalf("step %d: %+v", k, d)
			}
			if checkCap(t, c.Last()); d.StepRule == "cap" {
				capped++
			}
			if k >= resumeAt {
				if again, err := resumed.Step(&o); err != nil || again != d {
					t.Fatalf("step %d is %+v, and after a resume %+v, with the error %v", k, d, again, err)
				}
			}
			weights.update(d)
			size = d.BatchSize
		}
		if !bytes.Equal(save(t, c), save(t, resumed)) {
			t.Fatal("the resumed chain ends in another state")
		}
	})
	if capped == 0 {
		t.Error("the cap never bound a step")
	}
}
