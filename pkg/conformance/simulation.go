package conformance

import (
	"math"
	"math/rand/v2"

	"github.com/estune/estune/pkg/chain"
)

const (
	dimension  = 8
	labelNoise = 0.5
)

type vector [dimension]float64

func (v *vector) dot(w *vector) (sum float64) {
	for i, x := range v {
		sum += x * w[i]
	}
	return sum
}

func (v *vector) add(scale float64, w *vector) {
	for i, x := range w {
		v[i] += scale * x
	}
}

func (v *vector) distanceSq(w *vector) float64 {
	difference := *v
	difference.add(-1, w)
	return difference.dot(&difference)
}

// Simulation is a small, seeded training run for a plugin's tests: least squares with noisy labels, which follows a
// chain's decisions and takes every measurement that it asks for. The zero value is ready to use.
type Simulation struct {
	Seed uint64
	// Budget is the run's length in samples, as the chain is told it. 0 is unknown.
	Budget    int64
	Optimizer chain.Optimizer
	// OwnStepSize is the loop's own step size. The default, 0.05 for plain SGD, is stable.
	OwnStepSize float64
	// Distort may change each observation before the chain sees it.
	Distort func(step int, o *chain.Observation)

	random *rand.Rand
	calls  int
	// The best weights are 0. before and lastGrad are those of the last update.
	first, weights, before, lastGrad, momentum vector
}

// Step draws a batch, reports it to c and applies the decision.
func (s *Simulation) Step(c *chain.Chain) (chain.Decision, error) {
	if s.random == nil {
		s.random = rand.New(rand.NewPCG(s.Seed, 1))
		for i := range s.first {
			s.first[i] = 1 + s.random.Float64()
		}
		s.weights, s.before = s.first, s.first
	}
	// A hostile observation may lead a scheduler to ask for any size.
	size := min(max(c.BatchSize(), 8), 128)
	o, grad := s.observe(size, c.Measure())
	if s.Distort != nil {
		s.Distort(s.calls, &o)
	}
	s.calls++
	decision, err := c.Step(&o)
	if err != nil || decision.Skip {
		return decision, err
	}
	s.before, s.lastGrad = s.weights, grad
	var momentum vector
	momentum.add(s.Optimizer.Momentum, &s.momentum)
	momentum.add(1-s.Optimizer.Dampening, &grad)
	s.momentum = momentum
	s.weights.add(-decision.StepSize, &momentum)
	return decision, nil
}

func (s *Simulation) observe(size int, measure chain.Measure) (o chain.Observation, grad vector) {
	var (
		gradBefore   vector
		sampleNormSq float64
		share        = 1 / float64(size)
	)
	for range size {
		var input vector
		for i := range input {
			input[i] = s.random.NormFloat64() / math.Sqrt(float64(i+1))
		}
		label := labelNoise * s.random.NormFloat64()
		residual := input.dot(&s.weights) - label
		o.Loss += share * residual * residual / 2
		sampleNormSq += share * residual * residual * input.dot(&input)
		grad.add(share*residual, &input)
		gradBefore.add(share*(input.dot(&s.before)-label), &input)
		if measure.Has(chain.MeasureSampleGrads) {
			var own vector
			own.add(residual, &input)
			o.SampleGrads = append(o.SampleGrads, own[:])
		}
	}
	o.BatchSize, o.GradNormSq, o.Budget, o.Optimizer = size, grad.dot(&grad), s.Budget, s.Optimizer
	if o.OwnStepSize = chain.Known(s.OwnStepSize); s.OwnStepSize == 0 {
		o.OwnStepSize = chain.Known(0.05 / s.Optimizer.Gain())
	}
	if s.Optimizer.Preconditioned && measure.Has(chain.MeasureMetric) {
		o.MetricGradNormSq = chain.Known(o.GradNormSq)
	}
	if measure.Has(chain.MeasureNoise) {
		o.Parts, o.PartNormSq = size, chain.Known(sampleNormSq)
	}
	if measure.Has(chain.MeasureDistance) {
		o.DistanceSq = chain.Known(s.weights.distanceSq(&s.first))
	}
	if measure.Has(chain.MeasureWeights) {
		o.WeightNormSq = chain.Known(s.weights.dot(&s.weights))
	}
	if measure.Has(chain.MeasureProbe) && s.calls > 0 {
		update := s.weights
		update.add(-1, &s.before)
		o.Probe = chain.Probe{
			Curvature: grad.dot(&update) - gradBefore.dot(&update), StepNormSq: update.dot(&update),
			Cross: chain.Known(s.lastGrad.dot(&gradBefore)), DifferenceSq: chain.Known(s.lastGrad.distanceSq(&gradBefore)),
		}
	}
	return o, grad
}
