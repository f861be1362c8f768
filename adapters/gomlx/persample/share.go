package persample

import (
	"strings"

	"github.com/gomlx/gomlx/core/graph"
)

// share is what the samples contribute to the gradient of a shared node, through one use of it. Its functions build
// graph nodes, so only what is asked for is built.
type share struct {
	// stack has each sample's contribution.
	stack func() *graph.Node
	// normsSq, if there is one, gives their squared norms without the stack.
	normsSq func() *graph.Node
	// squares, if there is one, gives the weighted sum of their squares without the stack, as a stack of one.
	squares func(factors *graph.Node) *graph.Node
}

// mapped passes the share through a linear function of its stack.
func (s share) mapped(f func(stack *graph.Node) *graph.Node) share {
	return share{stack: func() *graph.Node { return f(s.stack()) }}
}

// rearranged passes the share through a function that only moves entries, and so keeps its short cuts.
func (s share) rearranged(f func(stack *graph.Node) *graph.Node) share {
	moved := s.mapped(f)
	moved.normsSq = s.normsSq
	if s.squares != nil {
		moved.squares = func(factors *graph.Node) *graph.Node { return f(s.squares(factors)) }
	}
	return moved
}

// outerShape gives the sizes of a layer that multiplies by a matrix [inputs, outputs] at several positions of each
// sample.
type outerShape struct {
	positions, inputs, outputs int
	// inputAxes is positionsFirst or inputsFirst, whichever the layer has at less cost.
	inputAxes string
}

// The axes of a stack, after samples and groups, as Einsum names them.
const (
	positionsFirst = "bgtm"
	inputsFirst    = "bgmt"
)

// outer is the share [groups, inputs, outputs] of such matrices, from the stacks of the layer's input and of its
// output's gradient [groups, positions, outputs].
func outer(shape outerShape, input, delta func() *graph.Node) share {
	s := share{stack: func() *graph.Node { return graph.Einsum(shape.inputAxes+",bgtn->bgmn", input(), delta()) }}
	switch {
	case shape.positions == 1:
		squared := func(x *graph.Node) *graph.Node { return graph.Square(mergeAxes(x, []int{0}, []int{1, 2})) }
		s.normsSq = func() *graph.Node {
			return sumEach(graph.Mul(graph.ReduceSum(squared(input()), -1), graph.ReduceSum(squared(delta()), -1)))
		}
		s.squares = func(factors *graph.Node) *graph.Node {
			return graph.InsertAxes(graph.Einsum("bgm,bgn->gmn", squared(input()), weighted(squared(delta()), factors)), 0)
		}
	case shape.positions*(shape.inputs+shape.outputs) < shape.inputs*shape.outputs:
		// ‖AᵀD‖² = ⟨AAᵀ, DDᵀ⟩ (Li et al., 2022, "ghost" norms).
		gram := func(axes string, x *graph.Node) *graph.Node {
			return graph.Einsum(axes+","+strings.Replace(axes, "t", "s", 1)+"->bgts", x, x)
		}
		s.normsSq = func() *graph.Node {
			return sumEach(graph.Mul(gram(shape.inputAxes, input()), gram(positionsFirst, delta())))
		}
	}
	return s
}
