package gomlx

import (
	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
)

// probe returns the batch's gradient at the weights before the last update. It changes no variable, so the step that
// follows has the same dropout masks, and the batch-norm averages see the batch once.
func (t *Trainer) probe(batch train.Batch) []*tensors.Tensor {
	set, spec, inputs := t.state.Previous.set, t.batch.draw.Spec, len(batch.Inputs)
	var args []any
	for _, values := range [][]*tensors.Tensor{batch.Inputs, batch.Labels} {
		for _, value := range values {
			args = append(args, value)
		}
	}
	key := programKey{"probe", set, [2]any{spec, inputs}}
	return t.programs.run(key, args, func(scope *model.Scope, g *graph.Graph, args []*graph.Node) []*graph.Node {
		earlier := make([]*graph.Node, len(set.weights))
		for i, w := range set.weights {
			earlier[i] = w.node(previous, g)
			w.SetNodeValue(earlier[i])
		}
		scope.SetTraining(g, true)
		predictions := t.modelFn(scope, spec, args[:inputs])
		if t.lossFn != nil {
			train.AddMainLoss(t.lossFn(args[inputs:], predictions))
		}
		for v, before := range changedVariables(scope.Store(), g) {
			v.SetNodeValue(before)
		}
		return autodiff.Gradient(train.TotalLoss(g), earlier...)
	})
}
