package pass

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/update"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
)

// outputMark is the log message of a pass's outputs. Logged nodes are the one way out of a train.Trainer's graph that
// needs no variable of a fixed shape.
const outputMark = "estune output"

// Layout describes one of the train.Trainer's graphs. Its outputs are a few sums, the gradients of the Set, and what it
// measures of the Samples. A graph that IsPlanned has made the update too, and has only the sums.
type Layout struct {
	Set       *weights.Set
	Samples   Samples
	Limits    Limits
	Hooks     update.Hooks
	IsPlanned bool
}

func (r *Runner) modelGraph(scope *model.Scope, spec any, inputs []*graph.Node) []*graph.Node {
	chosen, ok := spec.(variant)
	if !ok {
		return r.program.Model(scope, r.program.DrawOf(spec).Spec, inputs)
	}
	b := r.current
	if chosen.samples.Variance || chosen.planned.Ready != nil {
		inputs, b.added = inputs[:len(inputs)-1], inputs[len(inputs)-1]
	}
	b.inputs, b.labels = inputs, nil
	return r.program.Model(scope, chosen.spec, inputs)
}

func (r *Runner) lossGraph(labels, predictions []*graph.Node) *graph.Node {
	if r.current != nil {
		r.current.labels = labels
	}
	return r.program.Loss(labels, predictions)
}

// standIn is the optimizer that the train.Trainer sees.
type standIn struct{ *Runner }

func (r standIn) Clear(scope *model.Scope) error { return r.optimizer.Clear(scope) }

// UpdateGraphWithGradients lets train.Trainer.AccumulateGradients pass, so that the first step can say what to call.
func (standIn) UpdateGraphWithGradients(*model.Scope, []*graph.Node, dtypes.DType) {
	panic(ErrForeignAccumulation)
}

func (r standIn) UpdateGraph(scope *model.Scope, g *graph.Graph, loss *graph.Node) {
	if r.current == nil {
		panic(ErrNotWired)
	}
	r.catchOutputs(r.executors[r.current.variant])
	refuseWrongBatchNorm(loss)
	r.keepStatisticsFinite(loss)
	layout := Layout{Set: r.trainedSet(g)}
	var ownRate *graph.Node
	ownRate, layout.Hooks = r.optimizer.Defer(layout.Set, loss)
	gradients, ofSamples := r.current.gradientsGraph(&layout, loss, r.optimizer.Form.Preconditioned)
	for i, w := range layout.Set.Weights {
		optimizer.TraceNaNInGradients(scope, w.Variable, gradients[i])
	}
	planned := r.current.variant.planned
	layout.IsPlanned = r.optimizer.CanFollow(planned, layout.Set)
	sums := append([]*graph.Node{loss, ownRate}, r.gradientSums(&layout, gradients)...)
	if layout.IsPlanned {
		r.optimizer.Follow(planned, r.current.added, layout.Set, layout.Hooks, gradients, loss, sums[2])
		gradients = nil
	}
	for _, output := range slices.Concat([]*graph.Node{device.Pack(sums...)}, gradients, ofSamples) {
		graph.Identity(output).SetLogged(outputMark)
	}
	r.layouts[g.GraphId()], r.witness = layout, g
}

// isSummedInPlace says that a gradient's norm is taken after the pass, from its memory. XLA would compile a kernel for
// each, and the go backend would write out all the squares first, which raises ResNet-18's peak memory by a fifth.
func (r *Runner) isSummedInPlace(layout *Layout, i int) bool {
	return r.device.Backend.HasSharedBuffers() && !layout.IsPlanned && layout.Set.Weights[i].DType() == dtypes.Float32
}

// gradientSums is ‖g‖², but for what isSummedInPlace, and then any sample.
func (r *Runner) gradientSums(layout *Layout, gradients []*graph.Node) []*graph.Node {
	g := gradients[0].Graph()
	var squares []*graph.Node
	for i, gradient := range gradients {
		if !r.isSummedInPlace(layout, i) {
			squares = append(squares, device.Dot(device.Precise(gradient), device.Precise(gradient)))
		}
	}
	sums := []*graph.Node{device.Sum(g, squares)}
	if r.optimizer.Form.Measured {
		sums = append(sums, layout.Set.Sample(g, func(i int) *graph.Node { return gradients[i] })...)
	}
	return sums
}

func (r *Runner) trainedSet(g *graph.Graph) *weights.Set {
	var paths []string
	for v := range r.device.Store.IterVariables() {
		switch {
		case !v.Trainable || !v.InUseByGraph(g):
		case v.DType().IsComplex():
			panic(fmt.Errorf("estune: the variable %s is complex, and only real weights can be tuned", v.Path()))
		case v.DType().IsFloat():
			paths = append(paths, v.Path())
		default:
			// gomlx loads its random state from a checkpoint as trainable.
			v.SetTrainable(false)
		}
	}
	if len(paths) == 0 {
		panic(errors.New("estune: the model has no trainable variables"))
	}
	return r.index.Set(paths)
}

// keepStatisticsFinite undoes what the model does to its other variables in a step that is not finite.
func (r *Runner) keepStatisticsFinite(loss *graph.Node) {
	for v, before := range device.Changed(loss.Graph()) {
		if v.Trainable || !v.DType().IsFloat() || strings.HasPrefix(v.Path(), "/"+optimizer.Scope+"/") {
			continue
		}
		after := v.NodeValue(loss)
		finite := graph.LogicalAnd(graph.IsFinite(loss), graph.LogicalAll(graph.IsFinite(after)))
		v.SetNodeValue(graph.Where(finite, after, before))
		if !strings.HasPrefix(v.Path(), "/"+metric.Scope+"/") && !slices.Contains(r.Statistics, v.Path()) {
			r.Statistics = append(r.Statistics, v.Path())
		}
	}
}

// refuseWrongBatchNorm refuses gomlx's batch norm with UseBackendInference(false). It stops the gradient at the batch's
// mean and variance, so the loss falls and the gradients are wrong.
func refuseWrongBatchNorm(loss *graph.Node) {
	for v := range device.Changed(loss.Graph()) {
		if v.Name() != "variance" || model.GetStore(loss.Graph()).GetVariable(model.JoinPath(v.Scope(), "avg_weight")) == nil {
			continue
		}
		// The average is momentum·old + (1 − momentum)·batch.
		for _, term := range v.NodeValue(loss).Inputs() {
			if slices.ContainsFunc(term.Inputs(), func(factor *graph.Node) bool { return factor.StopGradient() && device.DependsOn(loss, factor) }) {
				panic(fmt.Errorf("estune: the batch norm in %s has UseBackendInference(false), for which gomlx computes wrong gradients; "+
					"use the backend's batch norm where it has one, or the one in estune's adapters/gomlx/models", v.Scope()))
			}
		}
	}
}
