package stress

import (
	"cmp"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

type optimizerKind string

// The optimizers have PyTorch's default settings, and a momentum of 0.9.
const (
	sgd      optimizerKind = "sgd"
	momentum optimizerKind = "momentum"
	adam     optimizerKind = "adam"
	rmsProp  optimizerKind = "rmsprop"
	lion     optimizerKind = "lion"
	// muon is for the matrices, with Adam for the biases.
	muon optimizerKind = "muon"

	beta1, beta2, epsilon = 0.9, 0.999, 1e-8
)

// usualRate is what people try first. SGD's is for a loss of ordinary scale, so it follows the task's.
func usualRate(t *Task) float64 {
	return cmp.Or(map[optimizerKind]float64{sgd: 0.1 / t.lossScale(), momentum: 0.01 / t.lossScale(), lion: 0.0001}[t.Optimizer], 0.001)
}

type optimizer struct {
	kind   optimizerKind
	net    *network
	update []float32
	// beta is the momentum of SGD or Adam.
	beta float32
	// steps is a slice so that recovery can put it back with the moments.
	first, second, steps []float32
}

func newOptimizer(kind optimizerKind, net *network) *optimizer {
	size := net.size
	return &optimizer{kind, net, make([]float32, size), beta1, make([]float32, size), make([]float32, size), make([]float32, 1)}
}

func (o *optimizer) form() chain.Optimizer {
	switch o.kind {
	case sgd:
		return chain.Optimizer{}
	case momentum:
		return chain.Optimizer{Momentum: beta1}
	case adam:
		return chain.Optimizer{Momentum: beta1, Dampening: beta1}
	}
	return chain.Optimizer{Measured: true}
}

func sqrt(x float32) float32 { return float32(math.Sqrt(float64(x))) }

// debias is Adam's correction of a moment at the coming step.
func (o *optimizer) debias(beta float64) float32 {
	return float32(1 / (1 - math.Pow(beta, float64(o.steps[0])+1)))
}

// metric writes what Adam will divide by once grad has entered it.
func (o *optimizer) metric(p, grad []float32) {
	debias := o.debias(beta2)
	for i, g := range grad {
		p[i] = sqrt((beta2*o.second[i]+(1-beta2)*g*g)*debias) + epsilon
	}
}

func (o *optimizer) step(weights, grad []float32, rate float64) {
	if o.kind == muon {
		o.muonDirection(grad)
	} else {
		o.direction(o.kind, grad, 0, len(grad))
	}
	for i, u := range o.update {
		weights[i] -= float32(rate) * u
	}
	o.steps[0]++
}

// direction sets a stretch of the update.
func (o *optimizer) direction(kind optimizerKind, grad []float32, from, to int) {
	first, second, update := o.first[from:to], o.second[from:to], o.update[from:to]
	debias1, debias2 := o.debias(float64(o.beta)), o.debias(beta2)
	for i, g := range grad[from:to] {
		switch kind {
		case sgd:
			update[i] = g
		case momentum:
			first[i] = o.beta*first[i] + g
			update[i] = first[i]
		case adam:
			first[i], second[i] = o.beta*first[i]+(1-o.beta)*g, beta2*second[i]+(1-beta2)*g*g
			update[i] = first[i] * debias1 / (sqrt(second[i]*debias2) + epsilon)
		case rmsProp:
			second[i] = 0.99*second[i] + 0.01*g*g
			update[i] = g / (sqrt(second[i]) + epsilon)
		case lion:
			update[i], first[i] = float32(cmp.Compare(0.9*first[i]+0.1*g, 0)), 0.99*first[i]+0.01*g
		case muon:
			first[i] = 0.95*first[i] + g
			update[i] = g + 0.95*first[i]
		}
	}
}

func (o *optimizer) muonDirection(grad []float32) {
	for i := range o.net.layers {
		l := &o.net.layers[i]
		biases := l.offset + l.in*l.out
		o.direction(muon, grad, l.offset, biases)
		o.direction(adam, grad, biases, biases+l.out)
		update, _ := l.parts(o.update)
		orthogonalise(update)
	}
}

// prodigy is the Adam form of Prodigy (Mishchenko and Defazio, 2024), with the defaults of prodigyopt 1.1.2.
type prodigy struct {
	origin             []float32
	first, second, sum []float64
	// distance is its estimate of the way to the solution, and the step size. progress is that estimate's numerator.
	distance, progress float64
}

func newProdigy(weights []float32) *prodigy {
	size := len(weights)
	return &prodigy{slices.Clone(weights), make([]float64, size), make([]float64, size), make([]float64, size), 1e-6, 0}
}

// step takes the schedule's factor.
func (p *prodigy) step(weights, grad []float32, factor float64) {
	d, memory, length := p.distance, math.Sqrt(beta2), 0.0
	p.progress *= memory
	for i := range grad {
		g := d * float64(grad[i])
		p.first[i], p.second[i] = beta1*p.first[i]+(1-beta1)*g, beta2*p.second[i]+(1-beta2)*g*g
		p.sum[i] = memory*p.sum[i] + factor*d*g
		p.progress += factor * d * g * float64(p.origin[i]-weights[i])
		length += math.Abs(p.sum[i])
	}
	if length > 0 {
		p.distance = max(d, p.progress/length)
	}
	for i := range weights {
		weights[i] -= float32(factor * d * p.first[i] / (math.Sqrt(p.second[i]) + p.distance*epsilon))
	}
}
