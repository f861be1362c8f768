package loop

import (
	"fmt"
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/reduce"
	"github.com/estune/estune/pkg/sampler"
)

// measure fills in what the chain has asked for and what is free, and returns the mean gradient.
func (t *Tuner[T]) measure(r *Report[T], o *chain.Observation) ([]T, error) {
	grad, err := t.reduceBatch(r, o)
	if err != nil || !chain.IsFinite(o.GradNormSq) || !chain.IsFinite(o.Loss) {
		return grad, err
	}
	if t.options.Optimizer.Measured {
		o.Raw = t.takeSample(r.Weights, grad)
	}
	asked := t.chain.Measure()
	var metric []T
	if t.options.Metric != nil {
		o.PartNormSq = chain.Value{}
		if asked.Has(chain.MeasureMetric | chain.MeasureProbe) {
			if metric, err = t.measureMetric(grad, r, o); err != nil {
				return nil, err
			}
		}
	}
	samples := o.BatchSize
	if r.Draw != nil {
		samples = len(r.Draw.Indices)
		describeDraw(r, o)
	}
	t.noteNoise(r, o)
	if asked.Has(chain.MeasureWeights) {
		o.WeightNormSq = chain.Known(reduce.DistanceSq(r.Weights, nil, metric))
	}
	if asked.Has(chain.MeasureDistance) {
		o.DistanceSq = chain.Known(0)
		if t.kept.Origin != nil {
			o.DistanceSq = chain.Known(reduce.DistanceSq(r.Weights, t.kept.Origin, metric))
		}
	}
	if asked.Has(chain.MeasureSampleGrads) {
		o.SampleGrads = t.sampleGrads(r, samples)
	}
	if asked.Has(chain.MeasureProbe) && t.kept.CanProbe {
		o.Probe, err = t.probe(r, grad, metric)
	}
	return grad, err
}

// reduceBatch returns the mean gradient, and sets the batch's size and its Euclidean norms.
func (t *Tuner[T]) reduceBatch(r *Report[T], o *chain.Observation) ([]T, error) {
	grad := r.Grad
	if grad == nil {
		t.mean = sized(t.mean, len(r.Weights))
		last := reduce.Parts[T]{Grads: r.Samples, Weights: r.SampleWeights}
		if r.Draw != nil {
			last, t.batch.Size = t.drawn(r.Samples, r.Draw, t.batch.Samples()), r.Draw.Size
		}
		moments, err := t.batch.Finish(t.mean, last)
		if err != nil {
			return nil, err
		}
		t.storeSamples(r.Samples)
		moments.Fill(o)
		grad = t.mean
	} else {
		o.BatchSize, o.GradNormSq = r.BatchSize, reduce.GradNormSq(grad, nil)
		if n := t.kept.Norms; n.Parts > 0 {
			o.BatchSize, o.Parts, o.PartNormSq = n.Samples, n.Parts, chain.Known(n.Sum/float64(n.Samples))
		}
	}
	if r.Draw != nil {
		o.BatchSize = r.Draw.Size
	}
	if r.BatchSize != 0 && r.BatchSize != o.BatchSize {
		return nil, fmt.Errorf("the report's BatchSize is %d, but %d samples were added", r.BatchSize, o.BatchSize)
	}
	if scale := r.lossScale(); scale != 1 {
		t.mean = sized(t.mean, len(grad))
		grad = unscale(t.mean, grad, scale)
		o.GradNormSq /= scale * scale
		o.PartNormSq = r.unscaleSquare(o.PartNormSq)
	}
	return grad, nil
}

func (t *Tuner[T]) takeSample(weights, grad []T) chain.Raw {
	s := &t.sample
	if size := int64(len(weights)); s.Size != size {
		t.places = chain.SamplePlaces(size)
		*s = chain.Raw{Size: size, Weights: make([]float64, len(t.places)), Grad: make([]float64, len(t.places))}
	}
	for j, place := range t.places {
		s.Weights[j], s.Grad[j] = float64(weights[place]), float64(grad[place])
	}
	return *s
}

func (t *Tuner[T]) measureMetric(grad []T, r *Report[T], o *chain.Observation) ([]T, error) {
	t.metric = sized(t.metric, len(grad))
	t.options.Metric(t.metric, grad)
	if j := slices.IndexFunc(t.metric, func(p T) bool { return p <= 0 }); j >= 0 {
		return nil, fmt.Errorf("the metric is %g for weight %d; it must be positive", float64(t.metric[j]), j)
	}
	o.MetricGradNormSq = chain.Known(reduce.GradNormSq(grad, t.metric))
	o.PartNormSq = r.unscaleSquare(t.batch.MetricPartNormSq(t.metric))
	return t.metric, nil
}

// describeDraw makes the noise estimate right for the batch's sampler.
func describeDraw[T reduce.Float](r *Report[T], o *chain.Observation) {
	if r.Draw.Kind() == sampler.Independent {
		// AddNormSq knows no member's probability, so then the noise is left to the probes.
		if discounted, ok := o.PartNormSq.Get(); ok && r.Grad == nil {
			o.GradVariance = chain.Known(discounted / float64(o.BatchSize))
		}
		o.Parts, o.PartNormSq = min(o.Parts, o.BatchSize), chain.Value{}
	}
	r.Draw.Describe(o)
}

// noteNoise says at the first step if the noise can come only from probes. Without those either, the fit says so.
func (t *Tuner[T]) noteNoise(r *Report[T], o *chain.Observation) {
	const consequence = ", so the noise is measured on probes alone, and less exactly"
	switch {
	case t.kept.Width > 0 || r.GradientAt == nil:
	case o.Parts < 2 && o.BatchSize > 1 && (r.Draw == nil || r.Grad != nil):
		t.chain.NoteOnce(chain.EventUnavailable, "the loop reports only the batch's gradient"+consequence)
	case r.Grad != nil && t.options.Metric != nil:
		t.chain.NoteOnce(chain.EventUnavailable, "Euclidean norms do not give the noise in the optimizer's metric"+consequence)
	}
}

func (t *Tuner[T]) sampleGrads(r *Report[T], samples int) [][]float64 {
	stored := t.kept.SampleGrads
	if len(stored) != samples*len(r.Weights) {
		t.chain.NoteOnce(chain.EventUnavailable, "a plugin asks for each sample's gradient, and the loop does not report them")
		return nil
	}
	return slices.Collect(slices.Chunk(unscale(stored, stored, r.lossScale()), len(r.Weights)))
}

// probe takes this batch's gradient at the weights before the last update. Without a callback the chain says what is lost.
func (t *Tuner[T]) probe(r *Report[T], grad, metric []T) (chain.Probe, error) {
	if r.GradientAt == nil {
		return chain.Probe{}, nil
	}
	t.probeGrad = sized(t.probeGrad, len(grad))
	clear(t.probeGrad)
	if err := r.GradientAt(t.probeGrad, t.kept.Before); err != nil {
		return chain.Probe{}, fmt.Errorf("probing: %w", err)
	}
	return reduce.Probe[T]{
		Before: t.kept.Before, After: r.Weights,
		GradBefore: unscale(t.probeGrad, t.probeGrad, r.lossScale()), GradAfter: grad, OldGrad: t.kept.OldGrad,
	}.Measure(metric), nil
}

func (r *Report[T]) lossScale() float64 {
	if r.LossScale == 0 {
		return 1
	}
	return r.LossScale
}

func (r *Report[T]) unscaleSquare(v chain.Value) chain.Value {
	if x, ok := v.Get(); ok {
		return chain.Known(x / (r.lossScale() * r.lossScale()))
	}
	return v
}

// unscale returns src divided by scale, in dst unless there is nothing to do.
func unscale[T reduce.Float](dst, src []T, scale float64) []T {
	if scale == 1 {
		return src
	}
	for j, x := range src {
		dst[j] = T(float64(x) / scale)
	}
	return dst
}

func sized[T any](s []T, n int) []T {
	if len(s) != n {
		return make([]T, n)
	}
	return s
}
