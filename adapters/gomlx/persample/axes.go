package persample

import (
	"slices"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/graph"

	"github.com/estune/estune/adapters/gomlx/internal/private"
)

// place says where the samples lie in a tensor: the axis is a row-major [outer, samples, inner].
type place struct{ axis, outer int }

const lost = -1

var (
	unary = []string{
		"Abs", "Cos", "Erf", "Exp", "Expm1", "Log", "Log1p", "Logistic", "Neg", "Rsqrt", "Sin", "Sqrt", "Tanh",
	}
	elementwise = slices.Concat(unary, []string{
		"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "Clamp", "ConvertDType", "Identity", "Sign",
		"Equal", "NotEqual", "GreaterThan", "GreaterOrEqual", "LessThan", "LessOrEqual", "LogicalAnd", "LogicalOr", "LogicalNot",
	})
)

// forward says where the samples of a node's input k lie in its output, if the operation keeps them apart.
func forward(node *graph.Node, k int, from place, samples int) (place, bool) {
	if op(node) == "Reshape" {
		return reshaped(dims(node.Inputs()[0]), dims(node), from, samples)
	}
	axis := outputAxis(node, k, from.axis)
	return place{axis, from.outer}, axis != lost
}

// backward says where the samples of a node lie in its input k. It is false if all samples read the same entries.
func backward(node *graph.Node, k int, to place, samples int) (place, bool) {
	input := node.Inputs()[k]
	if op(node) == "Reshape" {
		return reshaped(dims(node), dims(input), to, samples)
	}
	if input.NumOutputs() > 1 {
		return to, true
	}
	for axis := range input.Rank() {
		if outputAxis(node, k, axis) == to.axis {
			return place{axis, to.outer}, true
		}
	}
	return place{}, false
}

func reshaped(from, to []int, at place, samples int) (place, bool) {
	before := product(from[:at.axis]) * at.outer
	for axis := range to {
		if prefix := product(to[:axis]); before%prefix == 0 && prefix*to[axis]%(before*samples) == 0 {
			return place{axis, before / prefix}, true
		}
	}
	return place{}, false
}

// outputAxis is the axis of the output whose entry i reads only entry i along the given axis of input k.
func outputAxis(node *graph.Node, k, axis int) int {
	input := node.Inputs()[k]
	keptIf := func(kept bool) int {
		if kept && (node.NumOutputs() > 1 || axis < node.Rank() && dims(input)[axis] == dims(node)[axis]) {
			return axis
		}
		return lost
	}
	switch name := op(node); name {
	case "Slice", "Concatenate":
		// The size is unchanged only along an axis that is taken whole.
		return keptIf(true)
	case "Pad":
		config := private.Setting[[]compute.PadAxis](node, "AxesConfig")
		return keptIf(axis >= len(config) || config[axis] == compute.PadAxis{})
	case "Reverse":
		return keptIf(!slices.Contains(private.Setting[[]int](node, "Axes"), axis))
	case "CumSum", "FusedSoftmax":
		return keptIf(axis != private.Setting[int](node, "Axis"))
	case "FusedActivation", "FusedDense":
		return keptIf(k == 0 && axis < input.Rank()-1)
	case "FusedLayerNorm":
		return keptIf(k == 0 && !slices.Contains(private.Setting[compute.FusedLayerNormConfig](node, "Config").Axes, axis))
	case "FusedRoPE":
		return keptIf(k == 0 && axis == 0)
	case "FusedScaledDotProductAttention":
		return keptIf(axis == 0 && input.Rank() == node.Inputs()[0].Rank() && dims(input)[0] == dims(node.Inputs()[0])[0])
	case "SplitNode":
		return axis
	case "ReduceWindow":
		return keptIf(private.Setting[[]int](node, "WindowDimensions")[axis] == 1)
	case "ReduceSum", "ReduceMax", "ReduceMin":
		if node.IsScalar() {
			return lost
		}
		return slices.Index(others(input, private.Setting[[]int](node, "Axes")), axis)
	case "Transpose":
		return slices.Index(private.Setting[[]int](node, "Permutation"), axis)
	case "BroadcastInDim":
		if to := private.Setting[[]int](node, "BroadcastAxes")[axis]; dims(node)[to] == dims(input)[axis] {
			return to
		}
		return lost
	case "ConvGeneral":
		axes := private.Setting[compute.ConvolveAxesConfig](node, "Axes")
		if k == 0 && axis == axes.InputBatch && private.Setting[int](node, "BatchGroupCount") <= 1 {
			return axes.OutputBatch
		}
		return lost
	case "DotGeneral":
		side := dotSide(node, k)
		return slices.Concat(side.outputBatch, side.outputCross, []int{lost})[indexOr(slices.Concat(side.batch, side.cross), axis)]
	case "Gather":
		if k == 0 {
			return lost
		}
		indexed := others(input, []int{private.Setting[int](node, "IndexVectorAxis")})
		return append(others(node, private.Setting[[]int](node, "OffsetOutputAxes")), lost)[indexOr(indexed, axis)]
	default:
		return keptIf(slices.Contains(elementwise, name))
	}
}

// indexOr is the index of an axis in a list, or else the list's length.
func indexOr(axes []int, axis int) int {
	if i := slices.Index(axes, axis); i >= 0 {
		return i
	}
	return len(axes)
}

// side lists the axes of one operand of a DotGeneral, and where they go in its output.
type side struct{ batch, contracting, cross, outputBatch, outputCross []int }

func dotSide(node *graph.Node, k int) side {
	prefix := [2]string{"Lhs", "Rhs"}[k]
	s := side{batch: private.Setting[[]int](node, prefix+"BatchAxes"), contracting: private.Setting[[]int](node, prefix+"ContractingAxes")}
	s.cross = others(node.Inputs()[k], s.batch, s.contracting)
	s.outputBatch, s.outputCross = span(0, len(s.batch)), span(len(s.batch), len(s.cross))
	if k == 1 {
		s.outputCross = span(node.Rank()-len(s.cross), len(s.cross))
	}
	return s
}
