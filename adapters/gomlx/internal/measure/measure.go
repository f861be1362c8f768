// Package measure reduces an update to the few numbers of a chain.Observation, on the device.
package measure

import (
	"math"
	"slices"

	"github.com/gomlx/gomlx/core/graph"
	"gonum.org/v1/gonum/floats"

	"github.com/estune/estune/adapters/gomlx/internal/accumulate"
	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/update"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
	"github.com/estune/estune/pkg/chain"
)

// The entries of the vector that leaves the device. Any sample follows them.
const (
	ownRate = iota
	gradNormSq
	metricGradNormSq
	distanceSq
	weightNormSq
	squaresSum
	curvature
	stepNormSq
	cross
	differenceSq
	numSums
)

// wanted selects what is measured besides ‖g‖².
type wanted struct {
	metric, distance, weights, squares, probe bool
	sampled                                   *weights.Set
	// lacksNorms leaves out ‖g‖², in the metric too.
	lacksNorms bool
}

// Meter measures in one optimizer's metric.
type Meter struct {
	Device    *device.Device
	Optimizer *update.Optimizer
}

// Observe measures as much as is asked. All holds every weight that has been trained.
func (m Meter) Observe(u *accumulate.Update, asked chain.Measure, all *weights.Set) chain.Observation {
	form, last := m.Optimizer.Form, &u.Last
	want := wanted{
		distance: asked.Has(chain.MeasureDistance), weights: asked.Has(chain.MeasureWeights),
		probe: u.Probing, squares: last.Squares != nil || u.Parts > 1 && form.Preconditioned,
	}
	want.metric = form.Preconditioned && (want != wanted{} || asked.Has(chain.MeasureMetric))

	// The sums of a single pass are all that most steps need.
	isOnePass, sample, sampled := u.Parts == 1 && last.Set != nil && !last.Empty, last.Sample, u.Weights.Set
	if form.Measured {
		// The sample must stay the same from one task to the next.
		if sampled = sampled.Union(all.Where(func(w *weights.Weight) bool { return w.IsValid() && w.Trainable })); !isOnePass || sampled != last.Set {
			want.sampled = sampled
		}
	}
	sums := make([]float64, numSums)
	sums[ownRate], sums[gradNormSq] = last.OwnRate, last.NormSq
	first, others := m.split(u.Weights.Set, want)
	if !isOnePass || first != (wanted{}) {
		if sums = m.sum(u.Weights.Set, first); want.sampled != nil {
			sample = sums[numSums:]
		}
	}
	for _, other := range others {
		floats.Add(sums[distanceSq:numSums], m.sum(u.Weights.Set, other)[distanceSq:])
	}
	known := func(isWanted bool, entry int) (value chain.Value) {
		if isWanted {
			value = chain.Known(sums[entry])
		}
		return value
	}

	o := chain.Observation{
		Loss: u.LossSum / float64(u.Samples), BatchSize: u.Samples, NonFinite: u.NonFinite, Population: u.Population,
		Optimizer: form, OwnStepSize: chain.Known(sums[ownRate]), GradNormSq: sums[gradNormSq],
		MetricGradNormSq: known(want.metric, metricGradNormSq),
		DistanceSq:       known(want.distance, distanceSq), WeightNormSq: known(want.weights, weightNormSq),
	}
	if form.Measured {
		o.Raw = chain.Raw{Size: int64(sampled.Size), Weights: sample[:len(sample)/2], Grad: sample[len(sample)/2:]}
	}
	if want.probe {
		o.Probe = chain.Probe{
			Curvature: sums[curvature], StepNormSq: sums[stepNormSq], Cross: chain.Known(sums[cross]), DifferenceSq: chain.Known(sums[differenceSq]),
		}
	}
	if u.Compared == u.Samples {
		if o.KeptLoss = chain.Known(u.KeptLossSum / float64(u.Samples)); u.NonFinite {
			o.Loss = math.Inf(1)
		}
	}
	// A resumed update lacks the rows of the batches before the checkpoint.
	if last.Samples.Gradients && (last.Draw.Inclusion != nil || len(u.SampleGrads) == u.Samples) {
		o.SampleGrads = u.SampleGrads
	}
	describeNoise(&o, u, known(want.squares, squaresSum))
	return o
}

func describeNoise(o *chain.Observation, u *accumulate.Update, squares chain.Value) {
	switch last := &u.Last; {
	case u.Parts > 1:
		o.Parts, o.PartNormSq = u.Parts, chain.Known(squares.Or(u.NormSqSum)*u.Share())
	case last.Samples.Noise && last.Empty:
		// An empty batch's estimate is zero, and the mean is right only with it.
		o.GradVariance = chain.Known(0)
	case last.Samples.Variance:
		o.GradVariance = squares
	case last.Samples.Noise:
		o.Parts, o.PartNormSq, o.Population = last.Draw.Size, chain.Known(max(0, squares.Or(0))), last.Draw.Population
	}
}

// split shares the measurements among graphs. Where XLA compiles them each is in one graph or two, as compiling every
// combination that a run asks for would take longer than all its measuring.
func (m Meter) split(set *weights.Set, want wanted) (first wanted, others []wanted) {
	isCompiled := func(w *weights.Weight) bool { return !device.CanFuse(m.Device.Backend, w.DType()) }
	if device.IsGo(m.Device.Backend) || want.sampled == nil && !slices.ContainsFunc(set.Weights, isCompiled) {
		return want, nil
	}
	if want.distance || want.weights {
		others = append(others, wanted{metric: want.metric, distance: true, weights: true, lacksNorms: true})
	}
	if want.probe {
		others = append(others, wanted{metric: want.metric, probe: true, lacksNorms: true})
	}
	return wanted{metric: want.metric, squares: want.squares, sampled: want.sampled}, others
}

func (m Meter) sum(set *weights.Set, want wanted) []float64 {
	return device.Read(m.Device.Run("measuring", [2]any{set, want}, nil, func(g *graph.Graph, _ []*graph.Node) (sums []*graph.Node) {
		terms := [numSums][]*graph.Node{ownRate: {m.Optimizer.OwnRate(g)}}
		for _, w := range set.Weights {
			m.sumsGraph(g, w, want, func(entry int, x *graph.Node) { terms[entry] = append(terms[entry], x) })
		}
		for _, ofEntry := range terms {
			sums = append(sums, device.Sum(g, ofEntry))
		}
		if want.sampled != nil {
			sums = append(sums, want.sampled.Sample(g, func(i int) *graph.Node {
				if w := want.sampled.Weights[i]; slices.Contains(set.Weights, w) {
					return w.Slots[weights.Gradient].NodeValue(g)
				}
				return nil
			})...)
		}
		return []*graph.Node{device.Pack(sums...)}
	})[0])
}

// sumsGraph adds one weight's terms.
func (m Meter) sumsGraph(g *graph.Graph, w *weights.Weight, want wanted, add func(entry int, x *graph.Node)) {
	x, grad, dot := device.Precise(w.NodeValue(g)), w.Node(weights.Gradient, g), device.Dot
	// Gradients are measured over the preconditioner, and distances times it.
	over := func(v *graph.Node) *graph.Node { return v }
	times, thinOver, thinTimes := over, over, over
	if want.metric {
		p := m.Optimizer.Preconditioner(w, grad)
		over = func(v *graph.Node) *graph.Node { return graph.Div(v, p) }
		times = func(v *graph.Node) *graph.Node { return graph.Mul(v, p) }
		thinOver = func(v *graph.Node) *graph.Node { return graph.Div(v, w.Thin(p)) }
		thinTimes = func(v *graph.Node) *graph.Node { return graph.Mul(v, w.Thin(p)) }
	}
	if !want.lacksNorms {
		if add(gradNormSq, dot(grad, grad)); want.metric {
			add(metricGradNormSq, dot(grad, over(grad)))
		}
	}
	if want.distance {
		moved := graph.Sub(w.Thin(x), w.Node(weights.Origin, g))
		add(distanceSq, w.Whole(dot(moved, thinTimes(moved))))
	}
	if want.weights {
		add(weightNormSq, dot(x, times(x)))
	}
	if want.squares {
		add(squaresSum, device.Total(over(w.Node(weights.Squares, g))))
	}
	if want.probe {
		step, last := w.Step(g), w.Node(weights.PreviousGradient, g)
		earlier, alongStep := w.Probed(grad)
		difference := graph.Sub(last, earlier)
		add(curvature, alongStep)
		add(stepNormSq, dot(step, times(step)))
		add(cross, w.Whole(dot(last, thinOver(earlier))))
		add(differenceSq, w.Whole(dot(difference, thinOver(difference))))
	}
}
