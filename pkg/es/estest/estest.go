// Package estest has a problem whose Expected Smoothness constants are known exactly, for tests.
package estest

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
)

// Problem is least squares on an endless stream: fᵢ = ½(aᵀx − y)², with a ~ N(0, H) and y ~ N(0, σ²). The model holds
// for it with equality.
type Problem struct {
	// Curvatures is the diagonal of H.
	Curvatures []float64
	// LabelNoise is σ.
	LabelNoise float64
	// X holds the weights. The best are 0.
	X []float64

	random *rand.Rand
	// previous is the last Step's weights and gradient, for a probe.
	previousX, previousGrad []float64
}

// New returns a problem in five dimensions whose curvatures span a factor of 40, so that δ and G fall at different
// rates, started where the gap is about 60 times f*.
func New(seed uint64) *Problem {
	return NewWith(seed, []float64{2, 0.5, 0.2, 0.1, 0.05}, 0.5, []float64{2, -2, 3, -4, 5})
}

// NewWith returns the problem with the given diagonal of H, σ and starting weights.
func NewWith(seed uint64, curvatures []float64, labelNoise float64, start []float64) *Problem {
	return &Problem{Curvatures: curvatures, LabelNoise: labelNoise, X: slices.Clone(start), random: rand.New(rand.NewPCG(seed, 1))}
}

// Constants are those of one sample: A = tr H, B = 2 and C = σ²·tr H.
func (p *Problem) Constants() es.Constants {
	var trace float64
	for _, h := range p.Curvatures {
		trace += h
	}
	return es.Constants{A: trace, B: 2, C: p.LabelNoise * p.LabelNoise * trace}
}

// FStar is σ²/2.
func (p *Problem) FStar() float64 { return p.LabelNoise * p.LabelNoise / 2 }

// L is the largest curvature.
func (p *Problem) L() float64 { return slices.Max(p.Curvatures) }

// Exact returns f and ‖∇f‖² at X.
func (p *Problem) Exact() (loss, fullGradNormSq float64) {
	for j, h := range p.Curvatures {
		loss += h * p.X[j] * p.X[j] / 2
		fullGradNormSq += h * h * p.X[j] * p.X[j]
	}
	return loss + p.FStar(), fullGradNormSq
}

// Batch holds samples, each its inputs followed by its label.
type Batch [][]float64

// Draw returns size fresh samples.
func (p *Problem) Draw(size int) Batch {
	width := len(p.X) + 1
	values := make([]float64, 0, size*width)
	for range size {
		for _, h := range p.Curvatures {
			values = append(values, math.Sqrt(h)*p.random.NormFloat64())
		}
		values = append(values, p.LabelNoise*p.random.NormFloat64())
	}
	return slices.AppendSeq(make(Batch, 0, size), slices.Chunk(values, width))
}

// Gradients returns the batch's mean loss and mean gradient at x, and the gradient of each sample.
func (b Batch) Gradients(x []float64) (loss float64, mean []float64, each [][]float64) {
	size := float64(len(b))
	mean, each = make([]float64, len(x)), make([][]float64, len(b))
	values := make([]float64, len(b)*len(x))
	for i, sample := range b {
		residual := Dot(x, sample) - sample[len(x)]
		loss += residual * residual / (2 * size)
		each[i] = values[i*len(x) : (i+1)*len(x)]
		for j := range x {
			each[i][j] = residual * sample[j]
			mean[j] += each[i][j] / size
		}
	}
	return loss, mean, each
}

// Observe draws a batch and measures it as a loop would, with the probe and the per-sample norms and gradients that
// measure asks for. Update must follow.
func (p *Problem) Observe(size int, measure chain.Measure) (o chain.Observation, grad []float64) {
	batch := p.Draw(size)
	loss, grad, each := batch.Gradients(p.X)
	o = chain.Observation{Loss: loss, BatchSize: size, GradNormSq: Dot(grad, grad)}
	if measure.Has(chain.MeasureNoise) {
		var sum float64
		for _, g := range each {
			sum += Dot(g, g)
		}
		o.Parts, o.PartNormSq = size, chain.Known(sum/float64(size))
	}
	if measure.Has(chain.MeasureSampleGrads) {
		o.SampleGrads = each
	}
	if measure.Has(chain.MeasureProbe) && p.previousX != nil {
		_, before, _ := batch.Gradients(p.previousX)
		o.Probe = Probe(p.previousX, p.X, p.previousGrad, before, grad)
	}
	return o, grad
}

// Probe compares a batch's gradients before and after the update from one point to another, which oldGrad made.
func Probe(from, to, oldGrad, before, after []float64) chain.Probe {
	update, change := minus(to, from), minus(before, oldGrad)
	return chain.Probe{
		Curvature: Dot(minus(after, before), update), StepNormSq: Dot(update, update),
		Cross: chain.Known(Dot(before, oldGrad)), DifferenceSq: chain.Known(Dot(change, change)),
	}
}

// Update takes a step of SGD.
func (p *Problem) Update(stepSize float64, grad []float64) {
	p.previousX, p.previousGrad = append(p.previousX[:0], p.X...), grad
	for j, g := range grad {
		p.X[j] -= stepSize * g
	}
}

// Dot is the inner product.
func Dot(a, b []float64) (sum float64) {
	for i, x := range a {
		sum += x * b[i]
	}
	return sum
}

func minus(a, b []float64) []float64 {
	difference := slices.Clone(a)
	for i := range difference {
		difference[i] -= b[i]
	}
	return difference
}

// Covers reports, for A, B and C, whether the fit's interval holds the true value.
func Covers(fit es.Fit, truth es.Constants) [3]bool {
	return [3]bool{
		fit.Low.A <= truth.A && truth.A <= fit.High.A,
		fit.Low.B <= truth.B && truth.B <= fit.High.B,
		fit.Low.C <= truth.C && truth.C <= fit.High.C,
	}
}
