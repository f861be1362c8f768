package device

import (
	"fmt"
	"slices"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/compute/support/xslices"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"

	"github.com/estune/estune/adapters/gomlx/internal/fused"
)

// CanFuse reports whether package fused can run graphs on a backend's tensors of this type.
func CanFuse(backend compute.Backend, dtype dtypes.DType) bool {
	return backend.HasSharedBuffers() && fused.IsFast() && dtype == dtypes.Float32
}

// hosted is a graph that runs on the host, unless it has no program.
type hosted struct {
	program *fused.Program
	// The graph's parameters are its arguments and then the variables.
	variables           []*model.Variable
	parameters, results []shapes.Shape
	isChanged           []bool
}

func (d *Device) trace(args []shapes.Shape, build Builder) (h *hosted) {
	h = &hosted{parameters: args, isChanged: make([]bool, len(args))}
	d.Inspect(args, func(g *graph.Graph, args []*graph.Node) {
		results := build(g, args)
		var outputs []fused.Output
		for v, parameter := range variablesOf(g) {
			h.variables, h.parameters = append(h.variables, v), append(h.parameters, v.Shape().Clone())
			if h.isChanged = append(h.isChanged, v.ChangedInGraph(g)); v.ChangedInGraph(g) {
				outputs = append(outputs, fused.Output{Node: v.NodeValue(g), Tensor: int(parameter.GetParameterHandle())})
			}
		}
		for i, result := range results {
			outputs, h.results = append(outputs, fused.Output{Node: result, Tensor: g.NumParameters() + i}), append(h.results, result.Shape().Clone())
		}
		// What cannot be fused is left to the backend.
		h.program, _ = fused.New(outputs)
	})
	return h
}

// runOnHost is false if the graph cannot be fused.
func (d *Device) runOnHost(k key, args []any, build Builder) (results []*tensors.Tensor, ok bool) {
	h := d.hosted[k]
	if h != nil && h.program == nil {
		return nil, false
	}
	var inputs, spent []*tensors.Tensor
	for _, arg := range args {
		if gift, isDonated := arg.(donated); isDonated {
			arg, spent = gift.Tensor, append(spent, gift.Tensor)
		}
		inputs = append(inputs, tensors.MustFromAnyValue(arg))
	}
	if h == nil {
		h = d.trace(xslices.Map(inputs, (*tensors.Tensor).Shape), build)
		if d.hosted[k] = h; h.program == nil {
			return nil, false
		}
	}
	if slices.ContainsFunc(h.variables, func(v *model.Variable) bool { return !v.HasValue() }) {
		Must(d.Store.InitializeVariables(d.Backend, nil))
	}
	var flats []any
	for i, input := range append(inputs, xslices.Map(h.variables, (*model.Variable).MustValue)...) {
		if !input.Shape().Equal(h.parameters[i]) {
			panic(fmt.Errorf("%s: a tensor of the shape %s has become one of %s", k.name, h.parameters[i], input.Shape()))
		}
		flats = append(flats, flatOf(input, h.isChanged[i]))
	}
	for _, shape := range h.results {
		result := Check(tensors.FromShapeForBackend(d.Backend, d.number(), shape))
		results, flats = append(results, result), append(flats, flatOf(result, true))
	}
	h.program.Run(flats)
	for i, v := range h.variables {
		if h.isChanged[len(args)+i] {
			// This drops what gomlx has made of the old value, such as a constant.
			Must(v.SetValuePreservingOld(v.MustValue()))
		}
	}
	d.Recycle(spent)
	return results, true
}

// flatOf is a tensor's own memory, which lasts as long as the tensor.
func flatOf(t *tensors.Tensor, isWritten bool) (flat any) {
	access := t.ConstFlatData
	// A tensor that is only on the device has no other copy to go stale, and MutableFlatData would make one.
	if isWritten && t.IsLocal() {
		access = t.MutableFlatData
	}
	Must(access(func(memory any) { flat = memory }))
	return flat
}
