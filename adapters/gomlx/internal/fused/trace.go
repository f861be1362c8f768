// Package fused runs a graph of entry-by-entry arithmetic and whole sums on tensors in host memory, in place and in one
// pass. XLA on a CPU would take seconds to compile such a graph, and the go backend would make a pass for each operation.
//
// Each operation rounds as the go backend's does, so the results are the same bit for bit, but for the sums.
package fused

import (
	"fmt"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/support/exceptions"

	"github.com/estune/estune/adapters/gomlx/internal/private"
)

// Output is a node, and the index of the tensor that takes it. The graph's parameters come first among the tensors, in
// the order of their handles, and may be written over.
type Output struct {
	Node   *graph.Node
	Tensor int
}

// view selects evenly spaced entries of a flat tensor.
type view struct{ start, stride, count int }

func whole(node *graph.Node) view { return view{0, 1, node.Shape().Size()} }

// value is one operation. It is a scalar if its count is 1, and else it belongs to a loop over that many float32 entries.
type value struct {
	op op
	// Only mergeProducts sets c.
	a, b, c *value
	dtype   dtypes.DType
	// The view is of the tensor that is loaded or stored. Other operations have only its count.
	view
	tensor int
	// number is a scalar's result, and isLate says that it waits for the loops.
	number float64
	isLate bool
}

type viewed struct {
	node graph.NodeId
	view
}

type tracer struct {
	// values come after their operands.
	values []*value
	known  map[viewed]*value
}

// refusal is why a graph cannot be fused.
type refusal struct{ error }

func refuse(format string, args ...any) { panic(refusal{fmt.Errorf(format, args...)}) }

// New traces the outputs of a graph, which it does not keep. The error says why they cannot be fused.
func New(outputs []Output) (p *Program, err error) {
	refused := exceptions.TryCatch[refusal](func() {
		t := &tracer{known: map[viewed]*value{}}
		for _, output := range outputs {
			t.store(output.Node, output.Tensor, 0)
		}
		p = schedule(mergeProducts(t.values))
	})
	return p, refused.error
}

func (t *tracer) record(v value) *value {
	isScalarType := v.dtype == dtypes.Float64 || v.dtype == dtypes.Int64 && v.op.keepsIntegers()
	if v.count < 1 || v.dtype != dtypes.Float32 && (v.count > 1 || !isScalarType) || v.count > 1 && v.op.isScalarOnly() {
		refuse("there is no kernel for an operation on %d values of %s", v.count, v.dtype)
	}
	if v.isLate = v.isLate || v.a != nil && v.a.isLate || v.b != nil && v.b.isLate; v.isLate && v.count > 1 {
		refuse("a tensor depends on a sum")
	}
	t.values = append(t.values, &v)
	return &v
}

func (t *tracer) store(node *graph.Node, tensor, start int) {
	if node.Type() != graph.NodeTypeConcatenate || node.Rank() != 1 {
		size := node.Shape().Size()
		t.record(value{op: store, a: t.trace(node, whole(node)), dtype: node.DType(), view: view{start, 1, size}, tensor: tensor, isLate: size == 1})
		return
	}
	for _, part := range node.Inputs() {
		t.store(part, tensor, start)
		start += part.Shape().Size()
	}
}

// trace gives some entries of a node. Views move down to the loads, so a thin copy costs only its own entries.
func (t *tracer) trace(node *graph.Node, at view) *value {
	if node.Shape().Size() == 1 {
		at = whole(node)
	}
	key := viewed{node.Id(), at}
	if t.known[key] == nil {
		t.known[key] = t.translate(node, at)
	}
	return t.known[key]
}

func (t *tracer) translate(node *graph.Node, at view) *value {
	inputs, v := node.Inputs(), value{dtype: node.DType(), view: at}
	switch kind := node.Type(); {
	case kind == graph.NodeTypeParameter:
		v.op, v.tensor = load, int(node.GetParameterHandle())
	case kind == graph.NodeTypeConstant && node.Shape().Size() == 1:
		v.op = constant
		node.ConstantValue().MustConstFlatData(func(flat any) { v.number = entry(flat, 0) })
	case kind == graph.NodeTypeIdentity || kind == graph.NodeTypeReshape,
		kind == graph.NodeTypeBroadcastInDim && inputs[0].Shape().Size() == 1:
		return t.trace(inputs[0], at)
	case kind == graph.NodeTypeSlice && node.Rank() == 1:
		start, stride := private.Setting[[]int](node, "Starts")[0], private.Setting[[]int](node, "Strides")[0]
		return t.trace(inputs[0], view{start + at.start*stride, at.stride * stride, at.count})
	case kind == graph.NodeTypeReduceSum && node.Shape().Size() == 1:
		terms := inputs[0]
		for terms.Type() == graph.NodeTypeReduceSum {
			terms = terms.Inputs()[0]
		}
		if terms.Shape().Size() == 1 {
			return t.trace(terms, at)
		}
		if v.op, v.a, v.isLate = sum, t.trace(terms, whole(terms)), true; v.a.count == 1 {
			refuse("a sum is of a broadcast scalar")
		}
	default:
		isBroadcast := func(x *graph.Node) bool { return x.Shape().Size() != 1 && !x.Shape().EqualDimensions(node.Shape()) }
		if v.op = arithmetic[kind]; v.op == 0 || slices.ContainsFunc(inputs, isBroadcast) {
			refuse("there is no kernel for this %s", kind)
		}
		v.a, v.b = t.trace(inputs[0], at), t.trace(inputs[len(inputs)-1], at)
		v.count = max(v.a.count, v.b.count)
	}
	return t.record(v)
}
