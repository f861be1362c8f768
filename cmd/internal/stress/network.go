package stress

import (
	"math"
	"math/rand/v2"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
)

// matrix has a row for each sample.
type matrix = blas32.General

func newMatrix(rows, cols int) matrix { return reshaped(matrix{}, rows, cols) }

// reshaped reuses m's memory if it can.
func reshaped(m matrix, rows, cols int) matrix {
	if cap(m.Data) < rows*cols {
		m.Data = make([]float32, rows*cols)
	}
	return matrix{Rows: rows, Cols: cols, Stride: cols, Data: m.Data[:rows*cols]}
}

func row(m matrix, i int) []float32 { return m.Data[i*m.Cols:][:m.Cols] }

func addTo(sum, x []float32) {
	for i := range sum {
		sum[i] += x[i]
	}
}

// layer is a dense layer, and in a hidden one what follows it: layer norm, the activation and the residual sum.
type layer struct {
	in, out, offset          int
	hidden, tanh, norm, skip bool
	// x, normed and active are kept for the backward pass.
	x, normed, active, y, dz, dx matrix
	spreads                      []float32
}

// network is a perceptron whose weights are one flat slice.
type network struct {
	layers []layer
	size   int
}

func newNetwork(t *Task, inputs, outputs int) *network {
	n := &network{}
	for i, out := range append(t.Hidden[:len(t.Hidden):len(t.Hidden)], outputs) {
		hidden := i < len(t.Hidden)
		n.layers = append(n.layers, layer{
			in: inputs, out: out, offset: n.size, hidden: hidden, tanh: t.Tanh, norm: hidden && t.Norm, skip: hidden && i > 0 && t.Skip,
		})
		n.size, inputs = n.size+(inputs+1)*out, out
	}
	return n
}

// start draws weights as PyTorch does.
func (n *network) start(random *rand.Rand) []float32 {
	weights := make([]float32, 0, n.size)
	for _, l := range n.layers {
		for range (l.in + 1) * l.out {
			weights = append(weights, float32((2*random.Float64()-1)/math.Sqrt(float64(l.in))))
		}
	}
	return weights
}

func (l *layer) parts(flat []float32) (weights matrix, bias []float32) {
	own := flat[l.offset:]
	return matrix{Rows: l.in, Cols: l.out, Stride: l.out, Data: own[:l.in*l.out]}, own[l.in*l.out:][:l.out]
}

// forward's result is valid until the next call.
func (n *network) forward(flat []float32, x matrix) matrix {
	for i := range n.layers {
		x = n.layers[i].forward(flat, x)
	}
	return x
}

// backward writes the gradient of the latest forward pass, given that of its outputs.
func (n *network) backward(flat, grad []float32, dy matrix) {
	for i := len(n.layers) - 1; i >= 0; i-- {
		dy = n.layers[i].backward(flat, grad, dy, i > 0)
	}
}

func (l *layer) forward(flat []float32, x matrix) matrix {
	weights, bias := l.parts(flat)
	l.x, l.normed = x, reshaped(l.normed, x.Rows, l.out)
	for i := range x.Rows {
		copy(row(l.normed, i), bias)
	}
	blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, x, weights, 1, l.normed)
	if !l.hidden {
		return l.normed
	}
	if l.spreads = l.spreads[:0]; l.norm {
		for i := range x.Rows {
			l.spreads = append(l.spreads, standardize(row(l.normed, i)))
		}
	}
	l.active = reshaped(l.active, x.Rows, l.out)
	for i, z := range l.normed.Data {
		if l.active.Data[i] = max(z, 0); l.tanh {
			l.active.Data[i] = float32(math.Tanh(float64(z)))
		}
	}
	if !l.skip {
		return l.active
	}
	l.y = reshaped(l.y, x.Rows, l.out)
	copy(l.y.Data, x.Data)
	addTo(l.y.Data, l.active.Data)
	return l.y
}

func (l *layer) backward(flat, grad []float32, dy matrix, needsInput bool) matrix {
	l.dz = reshaped(l.dz, dy.Rows, l.out)
	copy(l.dz.Data, dy.Data)
	for i, a := range l.active.Data {
		if l.tanh {
			l.dz.Data[i] *= 1 - a*a
		} else if a == 0 {
			l.dz.Data[i] = 0
		}
	}
	for i, spread := range l.spreads {
		throughStandardize(row(l.dz, i), row(l.normed, i), spread)
	}
	weights, _ := l.parts(flat)
	weightGrad, biasGrad := l.parts(grad)
	blas32.Gemm(blas.Trans, blas.NoTrans, 1, l.x, l.dz, 0, weightGrad)
	clear(biasGrad)
	for i := range dy.Rows {
		addTo(biasGrad, row(l.dz, i))
	}
	if needsInput {
		l.dx = reshaped(l.dx, dy.Rows, l.in)
		blas32.Gemm(blas.NoTrans, blas.Trans, 1, l.dz, weights, 0, l.dx)
		if l.skip {
			addTo(l.dx.Data, dy.Data)
		}
	}
	return l.dx
}

// standardize gives x a mean of 0 and a spread of 1, and returns the spread that it had.
func standardize(x []float32) float32 {
	var mean, variance float32
	for _, v := range x {
		mean += v / float32(len(x))
	}
	for _, v := range x {
		variance += (v - mean) * (v - mean) / float32(len(x))
	}
	spread := float32(math.Sqrt(float64(variance) + 1e-5))
	for i := range x {
		x[i] = (x[i] - mean) / spread
	}
	return spread
}

func throughStandardize(grad, normed []float32, spread float32) {
	var mean, along float32
	for i, g := range grad {
		mean, along = mean+g/float32(len(grad)), along+g*normed[i]/float32(len(grad))
	}
	for i := range grad {
		grad[i] = (grad[i] - mean - along*normed[i]) / spread
	}
}
