// Package sampled makes a gomlx data set of any sampler.
package sampled

import (
	"fmt"
	"iter"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"

	"github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/pkg/sampler"
)

// prefetched is how many batches are kept ready.
const prefetched = 3

// Gather builds the batch of the given samples, with their first label tensor in the shape [batch, ..., 1]. views has a
// random number for each sample, for its augmentation. It is called from another goroutine.
type Gather func(indices []int, views []uint64) train.Batch

// Dataset is an endless train.Dataset. It gathers batches ahead of their use, in an order that the seed alone decides.
//
// Where a sampler's weights are not those of a plain mean, they follow the labels as a float32 tensor, which gomlx's
// cross-entropy losses take as weights. Batches of independent sampling are padded with rows of weight 0 to a few
// sizes, as each size is compiled anew.
type Dataset struct {
	sampler *sampler.Sampler
	gather  Gather
	used    sampler.State
}

// New takes over the sampler. To resume, restore the sampler first.
func New(s *sampler.Sampler, gather Gather) *Dataset {
	return &Dataset{sampler: s, gather: gather, used: s.State()}
}

// Name implements train.Dataset.
func (d *Dataset) Name() string { return fmt.Sprintf("%s sampling", d.used.Kind) }

// State is the sampler's state after the last batch that was yielded, whatever has been prefetched.
func (d *Dataset) State() sampler.State { return d.used }

// Iter goes on from the last batch that was yielded. Only one iteration may run at a time.
func (d *Dataset) Iter() iter.Seq2[train.Batch, error] {
	type prepared struct {
		batch train.Batch
		after sampler.State
	}
	return func(yield func(train.Batch, error) bool) {
		if err := d.sampler.Restore(d.used); err != nil {
			yield(train.Batch{}, err)
			return
		}
		ready, done := make(chan prepared, prefetched-1), make(chan struct{})
		go func() {
			defer close(ready)
			var draw sampler.Batch
			for {
				select {
				case <-done:
					return
				default:
					ready <- prepared{d.next(&draw), d.sampler.State()}
				}
			}
		}()
		defer func() {
			close(done)
			for unused := range ready {
				_ = unused.batch.Finalize() // nothing waits for it
			}
		}()
		for next := range ready {
			d.used = next.after
			if !yield(next.batch, nil) {
				return
			}
		}
	}
}

func (d *Dataset) next(draw *sampler.Batch) train.Batch {
	d.sampler.Draw(draw)
	return Assemble(draw, d.sampler.State(), d.gather)
}

// Assemble gathers one draw as a Dataset does. after is the sampler's state after the draw.
func Assemble(draw *sampler.Batch, after sampler.State, gather Gather) train.Batch {
	indices, views := slices.Clip(draw.Indices), slices.Clip(draw.Views)
	description := &gomlx.Draw{Size: draw.Size}
	switch after.Kind {
	case sampler.Normal:
		description.Population = after.Population
	case sampler.TauNice:
		description.Population, description.Independent = after.Population, true
	case sampler.Independent:
		description.Inclusion = make([]float64, len(indices))
		for j, weight := range draw.Weights {
			description.Inclusion[j] = min(1, 1/(weight*float64(after.Population)))
		}
		// Padding enters batch-norm statistics, so it is made of random samples.
		random := rand.New(rand.NewPCG(after.Seed, uint64(after.Draws)))
		for range paddedSize(len(indices), draw.Size) - len(indices) {
			indices, views = append(indices, random.IntN(after.Population)), append(views, random.Uint64())
		}
	}
	batch := gather(indices, views)
	description.Spec, batch.Spec = batch.Spec, description

	even := 1 / float64(len(indices))
	if after.Kind == sampler.Independent || slices.ContainsFunc(draw.Weights, func(w float64) bool { return w != even }) {
		batch.Labels = append(batch.Labels, lossWeights(draw.Weights, batch.Labels[0]))
	}
	return batch
}

// paddedSize rounds up to a multiple of about the deviation of the batch's size, which leaves some five sizes in use.
func paddedSize(drawn, expected int) int {
	step := 1 << bits.Len(uint(math.Sqrt(float64(expected))))
	return max(1, (drawn+step-1)/step) * step
}

// lossWeights turns the weights of a sum into those of the loss's mean, with one for each label of each row.
func lossWeights(weights []float64, labels *tensors.Tensor) *tensors.Tensor {
	dims := labels.Shape().Dimensions[:max(1, labels.Rank()-1)]
	rows, perRow := dims[0], 1
	for _, dim := range dims[1:] {
		perRow *= dim
	}
	values := make([]float32, rows*perRow)
	for i := range len(weights) * perRow {
		values[i] = float32(weights[i/perRow] * float64(rows))
	}
	return tensors.FromFlatDataAndDimensions(values, dims...)
}
