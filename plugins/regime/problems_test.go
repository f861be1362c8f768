package regime_test

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
)

// noise says how a sample's loss and gradient depart from those of f = ½·xᵀHx. Each kind is one term of the model.
type noise struct {
	// inputs makes the problem least squares with random inputs, whose noise is 2·tr H·δ + G. labels is then the
	// deviation of a label, which adds C.
	inputs bool
	labels float64
	// injected adds Gaussian noise of that many times δ to the gradient, and leaves the loss exact.
	injected float64
	// factor and dropout multiply the gradient, as a whole and weight by weight, by 1 plus so many normal deviates.
	factor, dropout float64
	// tilt adds ⟨z, x⟩ to the loss, with that deviation of each weight's z.
	tilt float64
}

// problem is such a function, plus a constant.
type problem struct {
	noise
	width, batch int
	// The jth curvature is j^−decay.
	decay, offset float64
	// fall is the number of e-folds by which the loss along the steepest direction falls in a run at a fixed step.
	// If it is 0 the step is automatic.
	fall float64
	// isCosine has the step fall from twice that size to 0.
	isCosine bool
}

// source is what a loop reports of the noise.
type source string

const (
	perSample    source = "per-sample"
	microBatches source = "micro-batches"
	probes       source = "probes"
)

// trainer runs SGD on a problem.
type trainer struct {
	problem
	random                *rand.Rand
	curvatures, start, x  []float64
	previousX, grad, draw []float64
}

func newTrainer(p problem, seed uint64) *trainer {
	t := &trainer{problem: p, random: rand.New(rand.NewPCG(seed, 2))}
	for j := range p.width {
		t.curvatures, t.x = append(t.curvatures, math.Pow(float64(j+1), -p.decay)), append(t.x, math.Copysign(1+t.random.Float64(), t.random.NormFloat64()))
	}
	t.start, t.draw = slices.Clone(t.x), make([]float64, p.batch*(p.width+1))
	return t
}

func (t *trainer) exact(x []float64) (gap, grad, trace float64) {
	for j, h := range t.curvatures {
		gap, grad, trace = gap+h*x[j]*x[j]/2, grad+h*h*x[j]*x[j], trace+h
	}
	return gap, grad, trace
}

// terms is the true noise of each regime.
func (t *trainer) terms() [3]float64 {
	gap, grad, trace := t.exact(t.x)
	if t.inputs {
		return [3]float64{2 * trace * gap, grad, t.labels * t.labels * trace}
	}
	return [3]float64{t.injected * gap, (t.factor*t.factor + t.dropout*t.dropout) * grad, t.tilt * t.tilt * float64(t.width)}
}

// gradients returns the drawn batch's loss and gradient at x, and the mean squared norm of so many equal parts of it.
func (t *trainer) gradients(x []float64, parts int) (loss float64, mean []float64, partNormSq float64) {
	gap, _, _ := t.exact(x)
	mean, part, size := make([]float64, t.width), make([]float64, t.width), t.batch/parts
	injected := math.Sqrt(t.injected * gap / float64(t.width))
	for i := range t.batch {
		z, own := t.draw[i*(t.width+1):], 0.0
		if t.inputs {
			own = t.labels * z[t.width]
			for j, h := range t.curvatures {
				own += math.Sqrt(h) * z[j] * x[j]
			}
			for j, h := range t.curvatures {
				part[j] += own * math.Sqrt(h) * z[j] / float64(size)
			}
			own *= own / 2
		} else {
			own = gap
			for j, h := range t.curvatures {
				own += t.tilt * z[j] * x[j]
				part[j] += (h*x[j]*(1+t.factor*z[t.width]+t.dropout*z[j]) + (injected+t.tilt)*z[j]) / float64(size)
			}
		}
		if loss += own / float64(t.batch); (i+1)%size == 0 {
			partNormSq += estest.Dot(part, part) / float64(parts)
			for j := range part {
				mean[j], part[j] = mean[j]+part[j]/float64(parts), 0
			}
		}
	}
	return loss, mean, partNormSq
}

// observe draws a batch. Under probes only every 50th step has a noise sample, after a few at the start.
func (t *trainer) observe(step int, from source, isAsked bool) chain.Observation {
	for i := range t.draw {
		t.draw[i] = t.random.NormFloat64()
	}
	parts := map[source]int{perSample: t.batch, microBatches: 4, probes: 1}[from]
	loss, grad, partNormSq := t.gradients(t.x, parts)
	o := chain.Observation{Loss: loss + t.offset, BatchSize: t.batch, GradNormSq: estest.Dot(grad, grad), FixedBatch: true}
	normSq := estest.Dot(t.x, t.x)
	o.WeightNormSq, o.DistanceSq = chain.Known(normSq), chain.Known(max(0, normSq-2*estest.Dot(t.x, t.start)+estest.Dot(t.start, t.start)))
	if parts > 1 {
		o.Parts, o.PartNormSq = parts, chain.Known(partNormSq)
	}
	if isDue := parts == 1 && (step%50 == 0 || step < 50 && step&(step-1) == 0); step > 0 && (isDue || isAsked) {
		_, before, _ := t.gradients(t.previousX, 1)
		o.Probe = estest.Probe(t.previousX, t.x, t.grad, before, grad)
	}
	t.grad = grad
	return o
}

func (t *trainer) update(stepSize float64) {
	t.previousX = append(t.previousX[:0], t.x...)
	for j, g := range t.grad {
		t.x[j] -= stepSize * g
	}
}
