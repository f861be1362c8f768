package persample

import (
	"github.com/gomlx/gomlx/core/graph"

	"github.com/estune/estune/adapters/gomlx/internal/device"
)

// Gradients stacks the gᵢ of a weight along a new first axis. n is the size that the loss is a mean over.
func (s *Split) Gradients(k, n int) *graph.Node {
	stack := graph.MulScalar(s.share(k).stack(), n)
	if r := s.regulariser(k); r != nil {
		stack = graph.Add(stack, graph.InsertAxes(r, 0))
	}
	return stack
}

// NormsSq is the vector of the ‖gᵢ‖², over all weights, for a loss that is the mean over its rows.
func (s *Split) NormsSq() *graph.Node {
	var sum *graph.Node
	for k := range s.weights {
		var norms *graph.Node
		if s.regulariser(k) == nil {
			norms = graph.MulScalar(s.share(k).norms(), s.samples*s.samples)
		} else {
			norms = sumEach(graph.Square(s.Gradients(k, s.samples)))
		}
		if sum == nil {
			sum = norms
		} else {
			sum = graph.Add(sum, graph.ConvertDType(norms, sum.DType()))
		}
	}
	return sum
}

func (s share) norms() *graph.Node {
	if s.normsSq != nil {
		return s.normsSq()
	}
	return sumEach(graph.Square(s.stack()))
}

// Detail says whether squares are given for each entry of a weight, as a diagonal metric needs them, or as their sum.
type Detail bool

// The values of Detail.
const (
	Summed    Detail = false
	Entrywise Detail = true
)

// Squares is Σ factorᵢ·cᵢ² for a weight. Nil factors are ones.
func (s *Split) Squares(k int, factors *graph.Node, detail Detail) *graph.Node {
	share := s.share(k)
	switch {
	case detail == Summed:
		return graph.ReduceAllSum(weighted(share.norms(), factors))
	case share.squares != nil:
		return graph.Reshape(share.squares(factors), dims(s.weights[k])...)
	}
	return graph.ReduceSum(weighted(graph.Square(share.stack()), factors), 0)
}

// SecondMoment is the mean of the gᵢ² for a weight. n is the size that the loss is a mean over.
func (s *Split) SecondMoment(k, n int, detail Detail) *graph.Node {
	moment := graph.MulScalar(s.Squares(k, nil, detail), n)
	r := s.regulariser(k)
	if r == nil {
		return moment
	}
	// The mean of (n·cᵢ + r)² is n·Σcᵢ² + r·(2g − r), as Σcᵢ = g − r.
	rest := graph.Mul(r, graph.Sub(graph.MulScalar(device.Precise(s.Gradient(k)), 2), r))
	if detail == Summed {
		rest = graph.ReduceAllSum(rest)
	}
	return graph.Add(moment, rest)
}

// Footprint counts the values of the per-sample gradients that Squares has to form in full, over all weights.
func (s *Split) Footprint(detail Detail) (values int) {
	for k, weight := range s.weights {
		if share := s.share(k); detail == Summed && share.normsSq == nil || detail == Entrywise && share.squares == nil {
			values += s.samples * weight.Shape().Size()
		}
	}
	return values
}
