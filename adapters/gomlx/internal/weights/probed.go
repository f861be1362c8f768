package weights

import (
	"slices"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"

	"github.com/estune/estune/adapters/gomlx/internal/device"
)

// Step is the last update, if the slot Previous is filled.
func (w *Weight) Step(g *graph.Graph) *graph.Node {
	return graph.Sub(device.Precise(w.NodeValue(g)), w.Node(Previous, g))
}

// ReduceProbed takes over gradients at the previous weights, and returns what the slot Probed holds of them. For a large
// weight that is Thin's values and then the product with the Step, as the curvature's terms cancel too much to be sampled.
// Both are linear, so they accumulate as a gradient does.
func (s *Set) ReduceProbed(gradients []*tensors.Tensor) []*tensors.Tensor {
	if !slices.ContainsFunc(s.Weights, (*Weight).IsLarge) {
		return gradients
	}
	on := s.index.device
	return on.Run("reducing", s, device.Donate(gradients...), func(g *graph.Graph, gradients []*graph.Node) (reduced []*graph.Node) {
		for i, w := range s.Weights {
			if x := gradients[i]; w.IsLarge() {
				reduced = append(reduced, device.Pack(w.Thin(x), device.Dot(device.Precise(x), w.Step(g))))
			} else {
				reduced = append(reduced, graph.Identity(x))
			}
		}
		return reduced
	})
}

// Probed reads that slot. It gives the thin gradient, and the curvature along the Step to the given whole gradient.
func (w *Weight) Probed(gradient *graph.Node) (thin, curvature *graph.Node) {
	probed, step := w.Node(Probed, gradient.Graph()), w.Step(gradient.Graph())
	if !w.IsLarge() {
		return probed, device.Dot(graph.Sub(gradient, probed), step)
	}
	last := w.ThinShape().Size()
	return graph.Slice(probed, graph.AxisRange(0, last)), graph.Sub(device.Dot(gradient, step), graph.Reshape(graph.Slice(probed, graph.AxisElem(last))))
}
