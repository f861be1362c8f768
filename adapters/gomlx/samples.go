package gomlx

import (
	"fmt"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"

	"github.com/estune/estune/adapters/gomlx/persample"
	"github.com/estune/estune/pkg/chain"
)

const (
	// maxSampleValues bounds the per-sample gradients that one graph may form in full: 1 GB of float32.
	maxSampleValues = 1 << 28
	// variantsPerSpec counts the values that samplesWanted takes for one data set.
	variantsPerSpec = 4
)

// samplesWanted selects what the train.Trainer's graph measures of the single samples.
type samplesWanted struct {
	// noise fills the slot squares with the samples' second moment, or with the gradient's variance if variance is set
	// too, for which the batch gets one more input.
	noise, variance bool
	gradients       bool
	// size is what the loss is a mean over, if that is not the number of rows.
	size int
}

// sampleLimits says why a graph cannot give a measurement.
type sampleLimits struct{ noise, gradients error }

// batchNodes are the batch in the graph that is being built.
type batchNodes struct {
	inputs, labels []*graph.Node
	factors        *graph.Node
}

// askOfSamples selects the graph for the batch in flight.
func (t *Trainer) askOfSamples(batch train.Batch) train.Batch {
	asked, draw := t.chain.Measure(), t.batch.draw
	var limits sampleLimits
	if t.latest != nil {
		limits = t.latest.limits
	}
	// The batches of a larger update are themselves a sample of the noise, and cost less.
	wanted := samplesWanted{
		noise:     asked.Has(chain.MeasureNoise) && limits.noise == nil && t.state.Pending.Parts == 0 && t.partsWanted() == 1,
		gradients: asked.Has(chain.MeasureSampleGrads) && limits.gradients == nil,
	}
	if (wanted.noise || wanted.gradients) && draw.Size != t.batch.rows {
		wanted.size = draw.Size
	}
	if wanted.variance = wanted.noise && draw.Inclusion != nil; wanted.variance {
		// Under independent sampling Σ(1 − pᵢ)·cᵢ² is unbiased for the variance of Σcᵢ (Horvitz and Thompson).
		factors := make([]float32, t.batch.rows)
		for i, p := range draw.Inclusion {
			factors[i] = float32(1 - p)
		}
		batch.Inputs = append(slices.Clip(batch.Inputs), tensors.FromFlatDataAndDimensions(factors, len(factors)))
	}
	t.batch.variant.samples = wanted
	batch.Spec = t.batch.variant
	return batch
}

// gradientsGraph returns a pass's results: the gradients, then any squares, then any per-sample gradients.
func (t *Trainer) gradientsGraph(p *pass, loss *graph.Node, weights []*graph.Node) (results []*graph.Node) {
	detail := persample.Detail(t.rule.form.Preconditioned)
	split, err := persample.New(loss, slices.Concat(t.nodes.inputs, t.nodes.labels), weights)
	p.limits = sampleLimits{err, err}
	if err == nil {
		p.limits = sampleLimits{checkSampleValues(split.Footprint(detail)), checkSampleValues(t.batch.rows * p.set.size())}
	}
	wanted, size := t.batch.variant.samples, t.batch.draw.Size
	p.samples.noise, p.samples.gradients = wanted.noise && p.limits.noise == nil, wanted.gradients && p.limits.gradients == nil
	p.samples.variance = p.samples.noise && wanted.variance
	if !p.samples.noise && !p.samples.gradients {
		return autodiff.Gradient(loss, weights...)
	}
	for k := range weights {
		results = append(results, split.Gradient(k))
	}
	var rows []*graph.Node
	for k := range weights {
		if p.samples.variance {
			results = append(results, split.Squares(k, t.nodes.factors, detail))
		} else if p.samples.noise {
			results = append(results, split.SecondMoment(k, size, detail))
		}
		if p.samples.gradients {
			rows = append(rows, widen(graph.Reshape(split.Gradients(k, size), t.batch.rows, -1), precise(loss)))
		}
	}
	if rows != nil {
		results = append(results, graph.Concatenate(rows, 1))
	}
	return results
}

func checkSampleValues(values int) error {
	if values > maxSampleValues {
		return fmt.Errorf("the batch's per-sample gradients have %d values, and the limit is %d", values, maxSampleValues)
	}
	return nil
}

// gatherSamples takes the results that follow the gradients.
func (t *Trainer) gatherSamples(results []*tensors.Tensor) {
	b := &t.batch
	if b.pass.samples.noise {
		results = b.pass.set.put(squares, results)
	}
	if !b.pass.samples.gradients {
		return
	}
	samples := min(b.rows, b.draw.Size)
	if b.draw.Inclusion != nil {
		samples = len(b.draw.Inclusion)
	}
	width := b.pass.set.size()
	t.sampleGrads = slices.AppendSeq(t.sampleGrads, slices.Chunk(float64s(results[0])[:samples*width], width))
	free(results)
}

// measuredOfSamples is what the latest batch has measured, for an update that is being made. It tells the chain, once,
// what it asked for in vain.
func (t *Trainer) measuredOfSamples() (measured samplesWanted) {
	if t.batch.pass == nil {
		return measured
	}
	tell := func(measure chain.Measure, cause error, consequence string) {
		if cause != nil && t.chain.Measure().Has(measure) && !t.state.Told.Has(measure) {
			t.state.Told |= measure
			t.chain.Note(chain.EventUnavailable, fmt.Sprintf("%s: %v", consequence, cause))
		}
	}
	limits := t.batch.pass.limits
	tell(chain.MeasureNoise, limits.noise, "the noise is measured between batches, by probes, and not from per-sample norms")
	tell(chain.MeasureSampleGrads, limits.gradients, "per-sample gradients are not reported")
	measured = t.batch.pass.samples
	// A resumed update lacks the rows of the batches before the checkpoint.
	measured.gradients = measured.gradients && (t.batch.draw.Inclusion != nil || len(t.sampleGrads) == t.state.Pending.Samples)
	return measured
}

// needsProbeForNoise reports whether only a probe can answer a request for the noise. It compares two whole batches
// at the same weights, which is right however their samples are coupled.
func (t *Trainer) needsProbeForNoise(asked chain.Measure) bool {
	return asked.Has(chain.MeasureNoise) && t.latest != nil && t.latest.limits.noise != nil && t.partsWanted() == 1
}

// float64s copies a tensor of float32 or float64 to the host.
func float64s(t *tensors.Tensor) []float64 {
	if t.DType() == dtypes.Float64 {
		return tensors.MustCopyFlatData[float64](t)
	}
	values := make([]float64, t.Size())
	tensors.MustConstFlatData(t, func(flat []float32) {
		for i, value := range flat {
			values[i] = float64(value)
		}
	})
	return values
}
