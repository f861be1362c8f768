package sampler

import (
	"math/bits"

	"github.com/estune/estune/pkg/chain"
)

// Batch is one draw. Its gradient g = Σⱼ Weights[j]·∇f(Indices[j]) is unbiased for the mean gradient of the data set,
// and the same sum of losses for the mean loss.
type Batch struct {
	Indices []int
	Weights []float64
	// Views holds a random number for each member, from which a loop can derive an augmentation that resumes exactly.
	Views []uint64
	// Size is the batch size that was asked for. Under Independent it is not len(Indices).
	Size int

	kind       Kind
	population int
}

func (b *Batch) add(index int, weight float64) {
	b.Indices, b.Weights = append(b.Indices, index), append(b.Weights, weight)
}

// Split cuts the batch into micro-batches of Size/parts, where parts must divide Size. Each is unbiased by itself,
// and the mean of their gradients is the batch's.
func (b *Batch) Split(parts int) []Batch {
	split := make([]Batch, parts)
	for k := range split {
		split[k] = Batch{Size: b.Size / parts, kind: b.kind, population: b.population}
	}
	for j, index := range b.Indices {
		k := uint64(j * parts / len(b.Indices))
		if b.kind == Independent {
			// Parts of even sizes would hide the noise that comes from the batch's own size.
			k, _ = bits.Mul64(b.Views[j], uint64(parts))
		}
		split[k].add(index, b.Weights[j]*float64(parts))
		split[k].Views = append(split[k].Views, b.Views[j])
	}
	return split
}

// Variance is an unbiased estimate of E‖g − ∇f‖², for chain.Observation.GradVariance, from ‖g‖² and the squared
// norms of the members' own, unweighted gradients. A batch of one has none, except under Independent.
func (b *Batch) Variance(gradNormSq float64, sampleNormSq []float64) chain.Value {
	n, size := float64(b.population), float64(b.Size)
	var squares float64
	for j, weight := range b.Weights {
		squares += weight * weight * sampleNormSq[j] * b.Discount(j)
	}
	if b.kind == Independent {
		return chain.Known(squares)
	}
	if b.Size < 2 {
		return chain.Value{}
	}
	variance := max(0, size*squares-gradNormSq) / (size - 1)
	if b.kind != Replacement {
		variance *= max(0, 1-size/n)
	}
	return chain.Known(variance)
}

// Kind is the sampler that drew the batch.
func (b *Batch) Kind() Kind { return b.kind }

// Discount is the factor on the j-th member's square in Variance: 1 − pᵢ under Independent, and otherwise 1.
func (b *Batch) Discount(j int) float64 {
	if b.kind != Independent {
		return 1
	}
	return max(0, 1-1/(float64(b.population)*b.Weights[j]))
}

// Describe sets the BatchSize and Population of an observation whose other fields are filled in, so that the chain's
// noise estimate from a probe, or from the parts of Split, is unbiased for this sampler. The one exception is parts
// under Independent with unequal pᵢ, which need Variance.
func (b *Batch) Describe(o *chain.Observation) {
	o.BatchSize, o.Population = b.Size, 0
	// Parts of one batch share no sample unless it was drawn with replacement. A probe's two batches share none only
	// within an epoch.
	fromParts := o.Parts > 1 && o.PartNormSq.IsKnown()
	if b.kind == Normal || fromParts && b.kind != Replacement {
		o.Population = b.population
	}
}
