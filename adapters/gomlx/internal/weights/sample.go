package weights

import (
	"slices"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"

	"github.com/estune/estune/pkg/chain"
)

// Sample gathers the weights at the chain's sample places, and then the gradient, for an optimizer that is measured. The
// function gives the gradient of the set's ith weight, or nil for zero.
func (s *Set) Sample(g *graph.Graph, gradient func(i int) *graph.Node) []*graph.Node {
	places, offset := chain.SamplePlaces(int64(s.Size)), 0
	var values, gradients []*graph.Node
	for i, w := range s.Weights {
		// An index for each axis spares the go backend a reshape, which would copy the whole tensor.
		var indices [][]int32
		for ; len(places) > 0 && int(places[0]) < offset+w.Shape().Size(); places = places[1:] {
			index, rest := make([]int32, w.Shape().Rank()), int(places[0])-offset
			for axis, length := range slices.Backward(w.Shape().Dimensions) {
				index[axis], rest = int32(rest%length), rest/length
			}
			indices = append(indices, index)
		}
		pick := func(x *graph.Node) *graph.Node {
			switch {
			case x == nil:
				return graph.Zeros(g, shapes.Make(w.DType(), len(indices)))
			case x.IsScalar():
				return x
			}
			return graph.Gather(x, graph.Const(g, indices))
		}
		if offset += w.Shape().Size(); indices != nil {
			values, gradients = append(values, pick(w.NodeValue(g))), append(gradients, pick(gradient(i)))
		}
	}
	return append(values, gradients...)
}
