package gomlx

import (
	"fmt"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
)

// checkBatchNorm refuses gomlx's batch norm with UseBackendInference(false). It stops the gradient at the batch's
// mean and variance, so the loss falls and the gradients are wrong.
func checkBatchNorm(scope *model.Scope, loss *graph.Node) error {
	var feedsLoss map[graph.NodeId]bool
	for v := range changedVariables(scope.Store(), loss.Graph()) {
		if v.Name() != "variance" || scope.Store().GetVariable(model.JoinPath(v.Scope(), "avg_weight")) == nil {
			continue
		}
		if feedsLoss == nil {
			feedsLoss = map[graph.NodeId]bool{}
			markInputs(loss, feedsLoss)
		}
		// The average is momentum·old + (1 − momentum)·batch.
		for _, term := range v.NodeValue(loss).Inputs() {
			for _, factor := range term.Inputs() {
				if factor.StopGradient() && feedsLoss[factor.Id()] {
					return fmt.Errorf("estune: the batch norm in %s has UseBackendInference(false), for which gomlx computes wrong gradients; "+
						"use the backend's batch norm where it has one, or the one in estune's adapters/gomlx/models", v.Scope())
				}
			}
		}
	}
	return nil
}

func markInputs(node *graph.Node, marked map[graph.NodeId]bool) {
	if marked[node.Id()] {
		return
	}
	marked[node.Id()] = true
	for _, input := range node.Inputs() {
		markInputs(input, marked)
	}
}
