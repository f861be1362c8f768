package gomlx

import (
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/optimizer"
)

// apply runs the program's optimizer on the gathered gradient, at the decided rate. It can keep what a probe needs.
func (t *Trainer) apply(rate float64, keep bool) {
	set := t.state.Pending.Weights.set
	t.dropPrevious()
	args := make([]any, 0, len(set.weights)+1)
	for _, w := range set.weights {
		grad := w.take(gradient)
		if keep {
			w.put(previousGradient, grad)
			args = append(args, grad)
		} else {
			args = t.programs.donate(args, grad)
		}
	}
	args = append(args, shapes.CastAsDType(rate, t.Store().GetVariable(ownRatePath).DType()))

	var latest pass
	if t.latest != nil {
		latest = *t.latest
	}
	if keep {
		t.copyWeights(set, previous)
		t.state.Previous.set = set
	}
	t.programs.run(programKey{"updating", set, latest.afterUpdateKey}, args,
		func(scope *model.Scope, _ *graph.Graph, args []*graph.Node) []*graph.Node {
			t.updateGraph(scope, set, args[:len(set.weights)], args[len(set.weights)], latest.afterUpdate)
			return nil
		})
}

func (t *Trainer) dropPrevious() {
	if last := t.state.Previous.set; last != nil {
		t.programs.discard(last, previous, previousGradient)
		t.state.Previous.set = nil
	}
}

func (t *Trainer) updateGraph(scope *model.Scope, set *weightSet, gradients []*graph.Node, rate *graph.Node, after []scopedGraphFn) {
	g := rate.Graph()
	rateVar, stepVar := scope.Store().GetVariable(ratePath), optimizer.GetGlobalStepVar(scope)
	ownRate, globalStep := rateVar.NodeValue(g), stepVar.NodeValue(g)
	rateVar.SetNodeValue(rate)
	// The optimizer counts the step, which has been counted already.
	stepVar.SetNodeValue(graph.MaxScalar(graph.AddScalar(globalStep, -1), 0))
	t.rule.updateGraph(scope, set, gradients)
	stepVar.SetNodeValue(globalStep)
	for _, a := range after {
		a.fn(scope.Store().Scope(a.scope), g)
	}
	rateVar.SetNodeValue(ownRate)
}
