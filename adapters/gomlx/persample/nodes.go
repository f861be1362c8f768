package persample

import (
	"slices"

	"github.com/gomlx/gomlx/core/graph"
)

// op names a node's operation, such as "DotGeneral".
func op(node *graph.Node) string { return node.Type().String() }

func dims(x *graph.Node) []int { return x.Shape().Dimensions }

// others lists the axes of x that are in none of the lists.
func others(x *graph.Node, lists ...[]int) (rest []int) {
	taken := slices.Concat(lists...)
	for axis := range x.Rank() {
		if !slices.Contains(taken, axis) {
			rest = append(rest, axis)
		}
	}
	return rest
}

// span lists count axes, starting at from.
func span(from, count int) []int {
	axes := make([]int, count)
	for i := range axes {
		axes[i] = from + i
	}
	return axes
}

func sizes(x *graph.Node, axes []int) []int {
	picked := make([]int, len(axes))
	for i, axis := range axes {
		picked[i] = dims(x)[axis]
	}
	return picked
}

func product(factors []int) int {
	result := 1
	for _, factor := range factors {
		result *= factor
	}
	return result
}

// A stack has the samples on its first axis, and one sample's tensor after it. The functions below number axes as
// that tensor does.

func reshapeStack(stack *graph.Node, dimensions ...int) *graph.Node {
	return graph.Reshape(stack, slices.Concat(dims(stack)[:1], dimensions)...)
}

func shifted(axes []int) []int {
	moved := make([]int, len(axes))
	for i, axis := range axes {
		moved[i] = axis + 1
	}
	return moved
}

func transposeStack(stack *graph.Node, order []int) *graph.Node {
	// Moving only axes of size one needs no copy.
	if slices.IsSorted(slices.DeleteFunc(shifted(order), func(axis int) bool { return dims(stack)[axis] == 1 })) {
		return reshapeStack(stack, sizes(stack, shifted(order))...)
	}
	return graph.TransposeAllAxes(stack, slices.Concat([]int{0}, shifted(order))...)
}

// untransposeStack undoes transposeStack.
func untransposeStack(stack *graph.Node, order []int) *graph.Node {
	inverse := make([]int, len(order))
	for i, axis := range order {
		inverse[axis] = i
	}
	return transposeStack(stack, inverse)
}

// mergeAxes orders a stack's axes as the groups list them, and makes one axis of each group.
func mergeAxes(stack *graph.Node, groups ...[]int) *graph.Node {
	merged := make([]int, len(groups))
	for i, group := range groups {
		merged[i] = product(sizes(stack, shifted(group)))
	}
	return reshapeStack(transposeStack(stack, slices.Concat(groups...)), merged...)
}

// sumStack sums over some of a stack's axes, and gives the result the shape of like.
func sumStack(stack *graph.Node, axes []int, like *graph.Node) *graph.Node {
	if len(axes) > 0 {
		stack = graph.ReduceSum(stack, shifted(axes)...)
	}
	return reshapeStack(stack, dims(like)...)
}

// sumEach leaves one number for each sample. It takes one axis at a time, as long float32 sums drift.
func sumEach(stack *graph.Node) *graph.Node {
	for stack.Rank() > 1 {
		stack = graph.ReduceSum(stack, -1)
	}
	return stack
}

// weighted multiplies each sample of a stack by its factor. Nil factors are ones.
func weighted(stack, factors *graph.Node) *graph.Node {
	if factors == nil {
		return stack
	}
	ones := slices.Repeat([]int{1}, stack.Rank()-1)
	return graph.Mul(stack, reshapeStack(graph.ConvertDType(factors, stack.DType()), ones...))
}
