package conformance

import (
	"math"
	"math/rand/v2"

	"github.com/estune/estune/pkg/chain"
)

const scenarioSteps = 400

// scenario is one kind of run. Each call of simulation gives the same one.
type scenario struct {
	name       string
	simulation func() *Simulation
}

var ordinaryRuns = []scenario{
	{"plain SGD", func() *Simulation { return &Simulation{Seed: 1, Budget: 8 * scenarioSteps} }},
	{"Adam, for an unknown length, with overflows and a spike", func() *Simulation {
		adam := chain.Optimizer{Momentum: 0.9, Dampening: 0.9, Preconditioned: true}
		return &Simulation{Seed: 2, Optimizer: adam, Distort: func(step int, o *chain.Observation) {
			if step%37 == 1 {
				o.GradNormSq = math.Inf(1)
			} else if step == 150 {
				o.Loss, o.GradNormSq = o.Loss*1e6, o.GradNormSq*1e12
			}
		}}
	}},
}

var hostileRuns = []scenario{
	distorted("only the batch gradient", func(o *chain.Observation) {
		*o = chain.Observation{Loss: o.Loss, BatchSize: o.BatchSize, GradNormSq: o.GradNormSq}
	}),
	distorted("zero gradients and a constant loss", func(o *chain.Observation) {
		scale(o, 0)
		o.Loss = 1
	}),
	distorted("batches of one", func(o *chain.Observation) {
		o.BatchSize, o.Parts, o.FixedBatch = 1, 1, true
		o.SampleGrads = o.SampleGrads[:min(1, len(o.SampleGrads))]
	}),
	distorted("a negative loss and negative curvature", func(o *chain.Observation) {
		o.Loss, o.Probe.Curvature = o.Loss-100, -o.Probe.Curvature
	}),
	distorted("a loss scaled by 1e30", func(o *chain.Observation) { scale(o, 1e30) }),
	distorted("a loss scaled by 1e-160", func(o *chain.Observation) { scale(o, 1e-160) }),
	{"extreme values at random", func() *Simulation {
		random := rand.New(rand.NewPCG(3, 3))
		return &Simulation{Seed: 3, Budget: 8 * scenarioSteps, Distort: func(_ int, o *chain.Observation) { scramble(o, random) }}
	}},
}

func distorted(name string, distort func(*chain.Observation)) scenario {
	return scenario{name, func() *Simulation {
		return &Simulation{Seed: 4, Budget: 8 * scenarioSteps, Distort: func(_ int, o *chain.Observation) { distort(o) }}
	}}
}

// scale multiplies the loss, and so the gradients, by factor.
func scale(o *chain.Observation, factor float64) {
	o.Loss, o.GradNormSq, o.Probe.Curvature = o.Loss*factor, o.GradNormSq*factor*factor, o.Probe.Curvature*factor
	for _, v := range []*chain.Value{&o.MetricGradNormSq, &o.PartNormSq, &o.Probe.Cross, &o.Probe.DifferenceSq} {
		if x, ok := v.Get(); ok {
			*v = chain.Known(x * factor * factor)
		}
	}
	for _, row := range o.SampleGrads {
		for i := range row {
			row[i] *= factor
		}
	}
}

// scramble replaces o with any observation that a chain accepts.
func scramble(o *chain.Observation, random *rand.Rand) {
	extremes := []float64{0, math.SmallestNonzeroFloat64, 1e-300, 1e-8, 1, 3, 1e8, 1e50, chain.MaxMagnitude}
	size := func() float64 { return extremes[random.IntN(len(extremes))] }
	signed := func() float64 { return math.Copysign(size(), random.NormFloat64()) }
	maybe := func(x float64) chain.Value {
		if random.IntN(4) == 0 {
			return chain.Value{}
		}
		return chain.Known(x)
	}
	batch := []int{1, 2, 8, 1000, chain.MaxBatchSize}[random.IntN(5)]
	grads := o.SampleGrads[:min(batch, len(o.SampleGrads))]
	*o = chain.Observation{
		Loss: signed(), BatchSize: batch, GradNormSq: size(), MetricGradNormSq: maybe(size()),
		Parts: 1 + random.IntN(batch), PartNormSq: maybe(size()), Population: random.IntN(3) * 8, SampleGrads: grads,
		DistanceSq: maybe(size()), WeightNormSq: maybe(size()), OwnStepSize: maybe(size()),
		Probe:     chain.Probe{Curvature: signed(), StepNormSq: size(), Cross: maybe(signed()), DifferenceSq: maybe(size())},
		Optimizer: chain.Optimizer{Momentum: 0.999 * float64(random.IntN(2)), Preconditioned: random.IntN(2) == 0},
		Budget:    []int64{0, 1, 1e4, math.MaxInt64}[random.IntN(4)], RefusedBatch: random.IntN(2) * random.IntN(64),
	}
	for _, row := range grads {
		for i := range row {
			row[i] = signed()
		}
	}
}
