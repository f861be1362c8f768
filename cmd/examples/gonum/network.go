package main

import (
	"math"

	"gonum.org/v1/gonum/mat"
)

const (
	inputs     = 3 // Two coordinates and a constant.
	hidden     = 32
	parameters = (inputs + 1) * hidden
)

// layers views a flat slice, of weights or of gradients, as the network's two matrices.
func layers(flat []float64) (first, second *mat.Dense) {
	return mat.NewDense(inputs, hidden, flat[:inputs*hidden]), mat.NewDense(hidden, 1, flat[inputs*hidden:])
}

// lossAndGradient returns half the mean squared error of tanh(x·W₁)·W₂, and writes its gradient to grad.
func lossAndGradient(grad, weights []float64, x, y *mat.Dense) float64 {
	w1, w2 := layers(weights)
	g1, g2 := layers(grad)
	n := float64(x.RawMatrix().Rows)

	var h, residual, back mat.Dense
	h.Mul(x, w1)
	h.Apply(func(_, _ int, v float64) float64 { return math.Tanh(v) }, &h)
	residual.Mul(&h, w2)
	residual.Sub(&residual, y)
	loss := mat.Dot(residual.ColView(0), residual.ColView(0)) / (2 * n)

	residual.Scale(1/n, &residual)
	g2.Mul(h.T(), &residual)
	back.Mul(&residual, w2.T())
	back.Apply(func(i, j int, v float64) float64 { return v * (1 - h.At(i, j)*h.At(i, j)) }, &back)
	g1.Mul(x.T(), &back)
	return loss
}

const beta1, beta2, epsilon = 0.9, 0.999, 1e-8

type adam struct {
	m, v  [parameters]float64
	steps float64
}

// metric writes the divisor √v̂ + ε that the update with grad will use, and changes nothing.
func (a *adam) metric(p, grad []float64) {
	correction := 1 - math.Pow(beta2, a.steps+1)
	for j, g := range grad {
		p[j] = math.Sqrt((beta2*a.v[j]+(1-beta2)*g*g)/correction) + epsilon
	}
}

func (a *adam) update(weights, grad []float64, stepSize float64) {
	var p [parameters]float64
	a.metric(p[:], grad)
	a.steps++
	correction := 1 - math.Pow(beta1, a.steps)
	for j, g := range grad {
		a.m[j], a.v[j] = beta1*a.m[j]+(1-beta1)*g, beta2*a.v[j]+(1-beta2)*g*g
		weights[j] -= stepSize * a.m[j] / correction / p[j]
	}
}
