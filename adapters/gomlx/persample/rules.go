package persample

import (
	"slices"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/private"
)

// use is a node whose input k is shared by all samples.
type use struct {
	node *graph.Node
	k    int
	// delta is the samples' share of the gradient of the node's output.
	delta share
	// operand gives an input as a stack, which is a stack of one if all samples read the same.
	operand func(k int) *graph.Node
	// stackOf splits a tensor of the node's shape, if the node has a part for each sample.
	stackOf func(*graph.Node) *graph.Node
	// samples is the size of the batch, if the node has a part for each sample, and else 0.
	samples int
}

func (u use) input() *graph.Node { return u.node.Inputs()[u.k] }

// pull gives the samples' share of the gradient of the shared input. It is false if there is no rule.
func (u use) pull() (share, bool) {
	if u.node.CustomGradient() != nil {
		return share{}, false
	}
	switch op(u.node) {
	case "Add", "Sub", "Mul", "Div", "Where":
		return u.arithmetic(), true
	case "BroadcastInDim":
		kept := private.Setting[[]int](u.node, "BroadcastAxes")
		return u.delta.mapped(func(d *graph.Node) *graph.Node {
			summed := others(u.node, kept)
			for axis, to := range kept {
				if dims(u.input())[axis] == 1 {
					summed = append(summed, to)
				}
			}
			return sumStack(d, slices.Sorted(slices.Values(summed)), u.input())
		}), slices.IsSorted(kept)
	case "Gather":
		return u.embedding()
	}
	if u.samples == 0 {
		return u.ofWeights()
	}
	switch op(u.node) {
	case "DotGeneral":
		return u.dot(), true
	case "FusedDense":
		return u.dense(), u.k > 0
	case "ConvGeneral":
		return u.convolution(), u.k == 1
	case "FusedLayerNorm":
		return u.layerNorm(), u.k > 0
	}
	return share{}, false
}

func (u use) arithmetic() share {
	return u.delta.mapped(func(d *graph.Node) *graph.Node {
		operand := func(k int) *graph.Node {
			if x := u.node.Inputs()[k]; x.IsScalar() {
				return device.Precise(x)
			}
			return u.operand(k)
		}
		switch name := op(u.node); {
		case name == "Sub" && u.k == 1:
			d = graph.Neg(d)
		case name == "Mul":
			d = graph.Mul(d, operand(1-u.k))
		case name == "Div" && u.k == 0:
			d = graph.Div(d, operand(1))
		case name == "Div":
			d = graph.Neg(graph.Div(graph.Mul(d, operand(0)), graph.Square(operand(1))))
		case name == "Where":
			chosen := graph.ConvertDType(operand(0), d.DType())
			if u.k == 2 {
				chosen = graph.OneMinus(chosen)
			}
			d = graph.Mul(d, chosen)
		}
		var spread []int
		for axis := range u.node.Rank() {
			if u.input().IsScalar() || dims(u.input())[axis] == 1 {
				spread = append(spread, axis)
			}
		}
		return sumStack(d, spread, u.input())
	})
}

// ofWeights has the rules for what a model does to its weights before they meet the batch.
func (u use) ofWeights() (share, bool) {
	node, input := u.node, u.input()
	switch name := op(node); {
	case name == "Identity" || name == "ConvertDType":
		return u.delta.rearranged(func(d *graph.Node) *graph.Node { return graph.ConvertDType(d, device.Precise(input).DType()) }), true
	case name == "Reshape":
		return u.delta.rearranged(func(d *graph.Node) *graph.Node { return reshapeStack(d, dims(input)...) }), true
	case name == "Transpose":
		order := private.Setting[[]int](node, "Permutation")
		return u.delta.rearranged(func(d *graph.Node) *graph.Node { return untransposeStack(d, order) }), true
	case name == "Slice":
		starts, strides := private.Setting[[]int](node, "Starts"), private.Setting[[]int](node, "Strides")
		padding := make([]compute.PadAxis, 1+input.Rank())
		for axis, start := range starts {
			stride := at(strides, axis, 1)
			padding[1+axis] = compute.PadAxis{Start: start, Interior: stride - 1, End: dims(input)[axis] - start - (dims(node)[axis]-1)*stride - 1}
		}
		return u.delta.rearranged(func(d *graph.Node) *graph.Node {
			return graph.Pad(d, graph.ScalarZero(d.Graph(), d.DType()), padding...)
		}), true
	case name == "Concatenate":
		axis, start := private.Setting[int](node, "Axis"), 0
		for _, earlier := range node.Inputs()[:u.k] {
			start += dims(earlier)[axis]
		}
		return u.delta.mapped(func(d *graph.Node) *graph.Node {
			return graph.SliceAxis(d, 1+axis, graph.AxisRange(start, start+dims(input)[axis]))
		}), true
	case slices.Contains(unary, name):
		return u.delta.mapped(func(d *graph.Node) *graph.Node {
			slope := autodiff.Gradient(graph.ReduceAllSum(node), input)[0]
			return graph.Mul(d, graph.InsertAxes(device.Precise(slope), 0))
		}), true
	}
	return share{}, false
}

// at reads a setting that gomlx leaves empty where it has its default.
func at[T any](settings []T, axis int, otherwise T) T {
	if len(settings) == 0 {
		return otherwise
	}
	return settings[axis]
}
