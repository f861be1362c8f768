package update

import (
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
)

// CanAverage is false for weights in half precision, which would round an averaged update's shorter steps away.
func (o *Optimizer) CanAverage(set *weights.Set) bool {
	return o.direct != nil && !slices.ContainsFunc(set.Weights, func(w *weights.Weight) bool {
		return w.DType() != dtypes.Float32 && w.DType() != dtypes.Float64
	})
}

// averageGraph makes the update of step into that of chain.Average.
func averageGraph(set *weights.Set, push, fade *graph.Node, step func()) {
	g := push.Graph()
	before := make([]*graph.Node, len(set.Weights))
	for i, w := range set.Weights {
		lead := w.Node(weights.Lead, g)
		before[i] = graph.Add(w.NodeValue(g), graph.Mul(lead, device.As(push, lead)))
		w.SetNodeValue(before[i])
	}
	step()
	for i, w := range set.Weights {
		after, lead := w.NodeValue(g), w.Node(weights.Lead, g)
		w.Slots[weights.Lead].SetNodeValue(graph.Mul(graph.Add(lead, graph.Sub(after, before[i])), graph.OneMinus(device.As(fade, lead))))
	}
}
