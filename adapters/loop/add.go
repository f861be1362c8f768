package loop

import (
	"fmt"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/reduce"
	"github.com/estune/estune/pkg/sampler"
)

// The Add methods keep none of the memory that they are given, and may be mixed within a batch. Step reports their
// faults.

// AddSample adds the gradient of one sample's own loss.
func (t *Tuner[T]) AddSample(grad []T) { t.addOne(grad, 1, 1) }

// AddWeighted adds a sample that counts weight times, as under importance sampling. The batch's gradient is the sum
// of weight·grad over the number of samples.
func (t *Tuner[T]) AddWeighted(grad []T, weight T) { t.addOne(grad, weight, 1) }

// AddSamples adds several samples' gradients. Their weights may be nil.
func (t *Tuner[T]) AddSamples(grads [][]T, weights []T) {
	t.add(reduce.Parts[T]{Grads: grads, Weights: weights, Samples: 1})
}

// AddDrawn adds the gradient of the own loss of a sampler's j-th member, with its weight. Set Report.Draw as well.
func (t *Tuner[T]) AddDrawn(grad []T, draw *sampler.Batch, j int) {
	t.row[0] = grad
	t.add(t.drawn(t.row[:], draw, j))
	t.row[0] = nil
}

// drawn weighs the gradients of a draw's members from the first one on.
func (t *Tuner[T]) drawn(grads [][]T, draw *sampler.Batch, first int) reduce.Parts[T] {
	t.drawWeights, t.drawDiscounts = t.drawWeights[:0], t.drawDiscounts[:0]
	for j := first; j < first+len(grads); j++ {
		t.drawWeights = append(t.drawWeights, T(draw.Weights[j]*float64(draw.Size)))
		t.drawDiscounts = append(t.drawDiscounts, draw.Discount(j))
	}
	return reduce.Parts[T]{Grads: grads, Weights: t.drawWeights, Discounts: t.drawDiscounts, Samples: 1}
}

// AddMean adds the mean gradient of a micro-batch or a worker. Their sizes may differ.
func (t *Tuner[T]) AddMean(grad []T, samples int) { t.addOne(grad, T(samples), samples) }

// AddSum adds the summed gradient of a micro-batch or a worker. Their sizes may differ.
func (t *Tuner[T]) AddSum(grad []T, samples int) { t.addOne(grad, 1, samples) }

// AddNormSq adds only the squared Euclidean norm of one sample's gradient, or of a micro-batch's mean gradient. The
// batch's gradient then goes in Report.Grad.
func (t *Tuner[T]) AddNormSq(normSq float64, samples int) {
	if t.usable(samples) {
		n := &t.kept.Norms
		n.Parts, n.Samples, n.Sum = n.Parts+1, n.Samples+samples, n.Sum+normSq*float64(samples)
		if normSq < 0 {
			t.addErr = fmt.Errorf("a squared norm is %g", normSq)
		}
	}
}

// normTotals sums the norms of a batch, each weighted by its samples.
type normTotals struct {
	Parts, Samples int
	Sum            float64
}

// usable reports whether a part of this size counts. An empty one, as from a worker that has run out, does not.
func (t *Tuner[T]) usable(samples int) bool {
	if samples < 0 && t.addErr == nil {
		t.addErr = fmt.Errorf("a part cannot have %d samples", samples)
	}
	return samples > 0 && t.addErr == nil
}

func (t *Tuner[T]) addOne(grad []T, weight T, samples int) {
	t.row[0], t.weight[0] = grad, weight
	t.add(reduce.Parts[T]{Grads: t.row[:], Weights: t.weight[:], Samples: samples})
	t.row[0] = nil
}

func (t *Tuner[T]) add(parts reduce.Parts[T]) {
	if !t.usable(parts.Samples) {
		return
	}
	if t.addErr = t.batch.Add(parts); t.addErr == nil && parts.Samples == 1 {
		t.storeSamples(parts.Grads)
	}
}

func (t *Tuner[T]) startBatch() {
	t.batch.Reset()
	t.batch.Size = 0
	t.batch.KeepSquares = t.options.Metric != nil && t.chain.Measure().Has(chain.MeasureMetric)
	t.addErr, t.kept.Norms, t.kept.SampleGrads = nil, normTotals{}, t.kept.SampleGrads[:0]
}

// sampleStore holds the gradients of a batch's samples end to end. It is used only when a plugin asks for them.
type sampleStore []float64

func (t *Tuner[T]) storeSamples(grads [][]T) {
	if !t.chain.Measure().Has(chain.MeasureSampleGrads) {
		return
	}
	for _, grad := range grads {
		for _, x := range grad {
			t.kept.SampleGrads = append(t.kept.SampleGrads, float64(x))
		}
	}
}
