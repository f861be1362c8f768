// Package reduce turns gradients into the few numbers that a chain observes.
//
// It reads each gradient once and accumulates in float64, whatever the gradients' type. It uses AVX2 when built with
// GOEXPERIMENT=simd, and several threads for long gradients. Neither changes a bit of any result.
package reduce

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// Float is the type of a gradient's elements.
type Float interface{ float32 | float64 }

// Parts are gradients of equally many samples each: of single samples, of micro-batches or of workers.
type Parts[T Float] struct {
	Grads [][]T
	// Weights multiply the gradients, as under importance sampling. Nil means 1 for each.
	Weights []T
	// Samples counts the samples of which each gradient is the sum. 0 means 1.
	Samples int
	// Discounts multiply the parts' squares in PartNormSq, and leave the mean alone. Nil means 1 for each.
	Discounts []float64
}

// Moments describe a batch. Its gradient g is the sum of its weighted parts over the number of its samples.
type Moments struct {
	Samples, Parts int
	// GradNormSq is ‖g‖².
	GradNormSq float64
	// PartNormSq is the mean of the squared norms of the parts' mean gradients, each weighted by its samples.
	PartNormSq float64
}

// Fill sets the fields of o that the moments answer, for an optimizer without a metric.
func (m Moments) Fill(o *chain.Observation) {
	o.BatchSize, o.GradNormSq, o.Parts, o.PartNormSq = m.Samples, m.GradNormSq, m.Parts, chain.Known(m.PartNormSq)
}

// Totals are the sums over the parts that a Batch holds, and all its state.
type Totals struct {
	Samples, Parts int
	// Sum is the sum of the weighted parts.
	Sum []float64
	// NormSq sums each weighted part's squared norm over its samples, and Squares does so for each coordinate.
	NormSq  float64
	Squares []float64
}

// Batch reduces the parts of one batch after another, in memory that does not grow with their number. The zero Batch
// is empty. It is not safe for concurrent use.
type Batch[T Float] struct {
	// KeepSquares, set before a batch's first part, lets MetricPartNormSq measure it in a metric that is known only
	// after its mean is, as Adam's is.
	KeepSquares bool
	// Size, if set when the batch is finished, is its number of samples whatever was added, and nothing need have
	// been. It is for independent sampling, where that number is only the expected one.
	Size int

	held Totals
	// squaredSamples counts the samples of the finished batch whose Squares are still held.
	squaredSamples int
	pass           pass[T]
}

// Samples counts the samples added so far.
func (b *Batch[T]) Samples() int { return b.held.Samples }

// Add adds parts to the batch. It keeps none of their memory. After an error the batch is as it was.
func (b *Batch[T]) Add(parts Parts[T]) error {
	if len(parts.Grads) == 0 {
		return nil
	}
	if err := b.check(parts, len(parts.Grads[0])); err != nil {
		return err
	}
	b.run(parts, len(parts.Grads[0]), nil)
	return nil
}

// Finish adds the last parts, which may be all of them or none, writes the batch's mean gradient to mean, and starts
// the next batch. After an error the batch is as it was.
func (b *Batch[T]) Finish(mean []T, last Parts[T]) (Moments, error) {
	if err := b.check(last, len(mean)); err != nil {
		return Moments{}, err
	}
	if b.held.Parts+len(last.Grads) == 0 && b.Size < 1 {
		return Moments{}, errors.New("the batch has no gradient")
	}
	gradNormSq := b.run(last, len(mean), mean)
	h := &b.held
	moments := Moments{Samples: h.Samples, Parts: h.Parts, GradNormSq: gradNormSq, PartNormSq: h.NormSq / float64(h.Samples)}
	b.Reset()
	b.squaredSamples = moments.Samples
	return moments, nil
}

// Reset drops the parts added so far.
func (b *Batch[T]) Reset() {
	b.held.Samples, b.held.Parts, b.held.NormSq, b.squaredSamples = 0, 0, 0, 0
}

// MetricPartNormSq is the PartNormSq of the batch just finished, in the diagonal metric p. It is unknown without
// KeepSquares.
func (b *Batch[T]) MetricPartNormSq(p []T) chain.Value {
	if b.squaredSamples == 0 || len(b.held.Squares) != len(p) {
		return chain.Value{}
	}
	var sum float64
	for j, square := range b.held.Squares {
		sum += square / float64(p[j])
	}
	return chain.Known(sum / float64(b.squaredSamples))
}

// Totals returns the state of an unfinished batch, valid until the batch changes.
func (b *Batch[T]) Totals() Totals {
	if b.held.Parts == 0 {
		return Totals{}
	}
	return b.held
}

// Restore continues the batch that had these Totals.
func (b *Batch[T]) Restore(t Totals) error {
	if t.Parts < 0 || t.Samples < t.Parts || (t.Parts == 0) != (t.Samples == 0) || (len(t.Squares) != 0 && len(t.Squares) != len(t.Sum)) {
		return errors.New("the totals are those of no batch")
	}
	t.Sum, t.Squares = slices.Clone(t.Sum), slices.Clone(t.Squares)
	b.held, b.squaredSamples = t, 0
	return nil
}

func (b *Batch[T]) check(parts Parts[T], width int) error {
	switch {
	case width == 0:
		return errors.New("a gradient is empty")
	case b.held.Parts > 0 && width != len(b.held.Sum):
		return errWidth(width, len(b.held.Sum))
	case parts.Weights != nil && len(parts.Weights) != len(parts.Grads):
		return fmt.Errorf("there are %d weights for %d gradients", len(parts.Weights), len(parts.Grads))
	case parts.Discounts != nil && len(parts.Discounts) != len(parts.Grads):
		return fmt.Errorf("there are %d discounts for %d gradients", len(parts.Discounts), len(parts.Grads))
	case parts.Samples < 0 || float64(parts.Samples)*float64(len(parts.Grads)) > math.MaxInt32:
		return fmt.Errorf("a part cannot have %d samples", parts.Samples)
	}
	for _, grad := range parts.Grads {
		if len(grad) != width {
			return errWidth(len(grad), width)
		}
	}
	return nil
}

func errWidth(got, want int) error {
	return fmt.Errorf("a gradient has %d values where %d are expected", got, want)
}

// run adds parts and, given mean, writes it and returns its squared norm.
func (b *Batch[T]) run(parts Parts[T], width int, mean []T) float64 {
	h, p := &b.held, &b.pass
	p.Parts, p.totals, p.mean, p.width, p.fresh = parts, h, mean, width, h.Parts == 0
	p.Samples = max(1, parts.Samples)
	if p.fresh {
		b.squaredSamples, h.Sum, h.Squares = 0, h.Sum[:0], h.Squares[:0]
		if b.KeepSquares {
			h.Squares = resized(h.Squares, width)
			clear(h.Squares)
		}
	}
	h.Parts += len(parts.Grads)
	h.Samples += len(parts.Grads) * p.Samples
	if mean != nil && b.Size > 0 {
		h.Samples = b.Size
	}
	partNormSq, meanNormSq := p.run()
	h.NormSq += partNormSq / float64(p.Samples)
	p.Parts, p.mean = Parts[T]{}, nil
	return meanNormSq
}

// resized returns n elements of any value, in the memory of s if that is large enough.
func resized[E any](s []E, n int) []E { return slices.Grow(s[:0], n)[:n] }
