package gomlx

import (
	"math"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"

	"github.com/estune/estune/pkg/chain"
)

// observe measures the gathered gradient, as far as the chain asks.
func (t *Trainer) observe() chain.Observation {
	pending, asked := &t.state.Pending, t.chain.Measure()
	set := pending.Weights.set
	ofSamples := t.measuredOfSamples()
	t.keepOrigin(set)
	wanted := sumsWanted{
		distance: asked.Has(chain.MeasureDistance), weights: asked.Has(chain.MeasureWeights),
		probe: pending.Probing, squares: ofSamples.noise || pending.Parts > 1 && t.rule.form.Preconditioned,
	}
	wanted.metric = t.rule.form.Preconditioned && (wanted != sumsWanted{} || asked.Has(chain.MeasureMetric))
	sums := t.batch.sums
	if sums == nil || pending.Parts > 1 || wanted != (sumsWanted{}) {
		sums = t.sum(set, wanted)
	}

	o := chain.Observation{
		Loss: pending.LossSum / float64(pending.Samples), BatchSize: pending.Samples, NonFinite: pending.NonFinite,
		GradNormSq: sums[gradNormSq], Population: pending.Population,
		Optimizer: t.rule.form, OwnStepSize: chain.Known(sums[ownRate]),
		Budget: t.budget(), FixedBatch: t.options.FixedBatch, RefusedBatch: t.state.Refused,
	}
	if sample := chain.Floats(sums[numSums:]); len(sample) > 0 {
		o.Raw = chain.Raw{Size: int64(set.size()), Weights: sample[:len(sample)/2], Grad: sample[len(sample)/2:]}
	}
	// A checkpoint may have left the copy out. The chain then has another taken.
	o.CanGoBack, t.state.LostCopy = !t.state.LostCopy, false
	if pending.Compared > 0 && pending.Compared == pending.Samples {
		if o.KeptLoss = chain.Known(pending.KeptLossSum / float64(pending.Samples)); pending.NonFinite {
			o.Loss = math.Inf(1)
		}
	}
	if wanted.metric {
		o.MetricGradNormSq = chain.Known(sums[metricGradNormSq])
	}
	if wanted.distance {
		o.DistanceSq = chain.Known(sums[distanceSq])
	}
	if wanted.weights {
		o.WeightNormSq = chain.Known(sums[weightNormSq])
	}
	if asked.Has(chain.MeasureSampleGrads) && ofSamples.gradients {
		o.SampleGrads = t.sampleGrads
	}
	switch draw := t.batch.draw; {
	case pending.Parts == 1 && t.batch.empty && asked.Has(chain.MeasureNoise) && !t.needsProbeForNoise(asked):
		// An empty batch's estimate is zero, and the mean is right only with it.
		o.GradVariance = chain.Known(0)
	case ofSamples.variance:
		o.GradVariance = chain.Known(sums[squaresSum])
	case ofSamples.noise:
		o.Parts, o.PartNormSq, o.Population = draw.Size, chain.Known(max(0, sums[squaresSum])), draw.Population
	case wanted.squares:
		o.Parts, o.PartNormSq = pending.Parts, chain.Known(sums[squaresSum]*pending.share())
	case pending.Parts > 1:
		o.Parts, o.PartNormSq = pending.Parts, chain.Known(pending.NormSqSum*pending.share())
	}
	if wanted.probe {
		o.Probe = chain.Probe{
			Curvature: sums[curvature], StepNormSq: sums[stepNormSq],
			Cross: chain.Known(sums[cross]), DifferenceSq: chain.Known(sums[differenceSq]),
		}
	}
	return o
}

// keepOrigin copies each weight before its first update.
func (t *Trainer) keepOrigin(set *weightSet) {
	var paths []string
	for _, w := range set.weights {
		if !w.has(origin) {
			paths = append(paths, w.Path())
		}
	}
	if paths == nil {
		return
	}
	set = t.weights.set(paths)
	t.state.Origin.set = t.weights.union(t.state.Origin.set, set)
	t.copyWeights(set, origin)
}

func (t *Trainer) copyWeights(set *weightSet, into slot) {
	set.put(into, t.programs.run(programKey{name: "copying", set: set}, nil,
		func(_ *model.Scope, g *graph.Graph, _ []*graph.Node) (values []*graph.Node) {
			for _, w := range set.weights {
				values = append(values, graph.Identity(w.NodeValue(g)))
			}
			return values
		}))
}
