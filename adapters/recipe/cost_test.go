package recipe_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// stepper returns a function that makes one step of the default chain, and answers its requests.
func stepper(tb testing.TB) (*chain.Chain, func()) {
	tb.Helper()
	c, err := recipe.New(recipe.Options{})
	if err != nil {
		tb.Fatal(err)
	}
	c.Warnings = nil
	random := rand.New(rand.NewPCG(1, 1))
	var o chain.Observation
	return c, func() {
		jitter := 0.5 + random.Float64()
		o = chain.Observation{Loss: jitter + 100/float64(c.Steps()+100), BatchSize: 32, GradNormSq: jitter, DistanceSq: chain.Known(10), Budget: 1 << 40}
		if c.Measure().Has(chain.MeasureProbe) {
			o.Probe = chain.Probe{Curvature: jitter, StepNormSq: 1, Cross: chain.Known(jitter / 4), DifferenceSq: chain.Known(jitter)}
		}
		if _, err := c.Step(&o); err != nil {
			tb.Fatal(err)
		}
	}
}

func TestAStepAllocatesNothingAndTheStateStaysSmall(t *testing.T) {
	c, step := stepper(t)
	thousand := func() {
		for range 1000 {
			step()
		}
	}
	if allocations := testing.AllocsPerRun(50, thousand); allocations != 0 {
		t.Errorf("%g allocations in 1000 steps", allocations)
	}
	if state, err := c.Save(); err != nil || len(state) > 1<<16 {
		t.Errorf("the state has %d bytes; error %v", len(state), err)
	}
}

// BenchmarkChain gives the time of a step and the size of the state, after runs of very different lengths.
func BenchmarkChain(b *testing.B) {
	for _, steps := range []int{1e3, 1e5, 1e7} {
		b.Run(fmt.Sprint(steps), func(b *testing.B) {
			var state []byte
			for b.Loop() {
				c, step := stepper(b)
				for range steps {
					step()
				}
				state, _ = c.Save()
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*steps), "ns/step")
			b.ReportMetric(float64(len(state)), "state-bytes")
		})
	}
}

// BenchmarkMeasured gives the time of a step for an optimizer that is measured, which here is SGD on noise.
func BenchmarkMeasured(b *testing.B) {
	c, err := recipe.New(recipe.Options{})
	if err != nil {
		b.Fatal(err)
	}
	random, noise := rand.New(rand.NewPCG(1, 1)), make([]float64, 1<<16)
	for i := range noise {
		noise[i] = random.NormFloat64()
	}
	const size = 1024
	o := chain.Observation{Loss: 1, BatchSize: 32, GradNormSq: size, Budget: 1 << 40, Optimizer: chain.Optimizer{Measured: true}}
	o.Raw = chain.Raw{Size: size, Weights: make([]float64, size)}
	b.ReportAllocs()
	for b.Loop() {
		o.Raw.Grad = noise[random.IntN(len(noise)-size):][:size]
		d, err := c.Step(&o)
		if err != nil {
			b.Fatal(err)
		}
		for i, g := range o.Raw.Grad {
			o.Raw.Weights[i] -= d.StepSize * g
		}
	}
}
