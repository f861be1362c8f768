package pass

import (
	"fmt"
	"slices"

	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/persample"
	"github.com/estune/estune/pkg/chain"
)

const (
	// maxSampleValues bounds the per-sample gradients that one graph may form in full: 1 GB of float32.
	maxSampleValues = 1 << 28
	// variantsPerSpec counts the values that Samples takes for one data set, and the plans with and without an average.
	variantsPerSpec = 6
)

// Samples is what a graph measures of the single samples.
type Samples struct {
	// Noise gives the Result's Squares: the samples' second moment, or the gradient's variance if Variance is set too, for
	// which the batch gets one more input.
	Noise, Variance bool
	Gradients       bool
	// size is what the loss is a mean over, if that is not the number of rows.
	size int
}

// Limits says why a graph cannot give a measurement.
type Limits struct{ Noise, Gradients error }

// askOfSamples selects the batch's graph.
func (b *batch) askOfSamples(asked chain.Measure, limits Limits) {
	wanted := Samples{
		Noise:     asked.Has(chain.MeasureNoise) && limits.Noise == nil,
		Gradients: asked.Has(chain.MeasureSampleGrads) && limits.Gradients == nil,
	}
	if (wanted.Noise || wanted.Gradients) && b.draw.Size != b.rows {
		wanted.size = b.draw.Size
	}
	if wanted.Variance = wanted.Noise && b.draw.Inclusion != nil && b.rows > 0; wanted.Variance {
		// Under independent sampling Σ(1 − pᵢ)·cᵢ² is unbiased for the variance of Σcᵢ (Horvitz and Thompson).
		factors := make([]float32, b.rows)
		for i, p := range b.draw.Inclusion {
			factors[i] = float32(1 - p)
		}
		b.Inputs = append(slices.Clip(b.Inputs), tensors.FromFlatDataAndDimensions(factors, len(factors)))
	}
	b.variant = variant{spec: b.draw.Spec, samples: wanted}
	b.Spec = b.variant
}

// gradientsGraph returns the gradients, and then any squares and any per-sample gradients. It fills in what the layout
// says of the samples.
func (b *batch) gradientsGraph(layout *Layout, loss *graph.Node, entryByEntry bool) (gradients, ofSamples []*graph.Node) {
	var values, rows []*graph.Node
	for _, w := range layout.Set.Weights {
		values = append(values, w.NodeValue(loss))
	}
	detail := persample.Detail(entryByEntry)
	split, err := persample.New(loss, slices.Concat(b.inputs, b.labels), values)
	limits := Limits{err, err}
	if err == nil {
		limits = Limits{checkSampleValues(split.Footprint(detail)), checkSampleValues(b.rows * layout.Set.Size)}
	}
	wanted := b.variant.samples
	wanted.Noise, wanted.Gradients = wanted.Noise && limits.Noise == nil, wanted.Gradients && limits.Gradients == nil
	wanted.Variance = wanted.Variance && wanted.Noise
	if layout.Samples, layout.Limits = wanted, limits; !wanted.Noise && !wanted.Gradients {
		return autodiff.Gradient(loss, values...), nil
	}
	for k := range values {
		gradients = append(gradients, split.Gradient(k))
		if wanted.Variance {
			ofSamples = append(ofSamples, split.Squares(k, b.added, detail))
		} else if wanted.Noise {
			ofSamples = append(ofSamples, split.SecondMoment(k, b.draw.Size, detail))
		}
		if wanted.Gradients {
			rows = append(rows, device.As(graph.Reshape(split.Gradients(k, b.draw.Size), b.rows, -1), device.Precise(loss)))
		}
	}
	if rows != nil {
		ofSamples = append(ofSamples, graph.Concatenate(rows, 1))
	}
	return gradients, ofSamples
}

func checkSampleValues(values int) error {
	if values > maxSampleValues {
		return fmt.Errorf("the batch's per-sample gradients have more than %d values", maxSampleValues)
	}
	return nil
}

// readSamples takes the outputs that follow the gradients.
func (b *batch) readSamples(result *Result, outputs []*tensors.Tensor) {
	if result.Samples.Noise {
		result.Squares = outputs[:len(result.Set.Weights)]
	}
	if result.Samples.Gradients {
		samples := min(b.rows, b.draw.Size)
		if b.draw.Inclusion != nil {
			samples = len(b.draw.Inclusion)
		}
		result.SampleGrads = slices.Collect(slices.Chunk(device.Read(outputs[len(outputs)-1])[:samples*result.Set.Size], result.Set.Size))
	}
}
