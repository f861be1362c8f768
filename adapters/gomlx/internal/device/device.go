// Package device runs the small graphs that the adapter adds to the trainer's. None holds the model, so a change in what
// is measured compiles quickly.
//
// Like gomlx's graph code, it and the packages that use it panic with an error, which package pipeline catches.
package device

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/compute/support/xslices"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
)

// Scope holds all that the adapter keeps in the store.
const Scope = "/estune"

// Device is a backend and a store, with the graphs that have been compiled for them.
type Device struct {
	Backend compute.Backend
	Store   *model.Store
	// Assignment is that of the trainer's graphs.
	Assignment []compute.DeviceNum
	execs      map[key]*model.Exec
	hosted     map[key]*hosted
}

type key struct {
	name    string
	variant any
}

// Builder makes a graph's results from its arguments.
type Builder func(g *graph.Graph, args []*graph.Node) []*graph.Node

// New returns a Device with no graphs.
func New(backend compute.Backend, store *model.Store) *Device {
	return &Device{Backend: backend, Store: store, execs: map[key]*model.Exec{}, hosted: map[key]*hosted{}}
}

// Run runs a graph, which is built the first time. The name and the variant, any comparable value, must tell apart all
// that it depends on. On a CPU it is fused if it can be.
func (d *Device) Run(name string, variant any, args []any, build Builder) []*tensors.Tensor {
	if CanFuse(d.Backend, dtypes.Float32) {
		if results, ok := d.runOnHost(key{name, variant}, args, build); ok {
			return results
		}
	}
	return d.RunCompiled(name, variant, args, build)
}

// RunCompiled is Run by the backend, which also tells apart the shapes of the arguments.
func (d *Device) RunCompiled(name string, variant any, args []any, build Builder) []*tensors.Tensor {
	exec := d.execs[key{name, variant}]
	if exec == nil {
		exec = d.newExec(build)
		exec.WithName("estune " + name).SetMaxCache(-1).SetNodeLogger(nil)
		if d.Assignment != nil {
			exec.WithDeviceAssignment(d.Assignment)
		}
		d.execs[key{name, variant}] = exec
	}
	for i, arg := range args {
		if gift, ok := arg.(donated); ok {
			args[i] = Check(graph.DonateTensorBuffer(gift.Tensor, d.Backend, d.number()))
		}
	}
	results, err := exec.Call(args...)
	if err != nil {
		panic(fmt.Errorf("%s: %w", name, err))
	}
	return results
}

// RunCopying is Run for results as large as the weights, whose memory the go backend reuses only if it has made them.
func (d *Device) RunCopying(name string, variant any, args []any, build Builder) []*tensors.Tensor {
	if IsGo(d.Backend) {
		return d.RunCompiled(name, variant, args, build)
	}
	return d.Run(name, variant, args, build)
}

func (d *Device) newExec(build Builder) *model.Exec {
	return Check(model.NewExecCanonical(d.Backend, d.Store,
		func(_ *model.Scope, g *graph.Graph, args []*graph.Node) []*graph.Node { return build(g, args) }, -1, -1, false, true, true))
}

func (d *Device) number() compute.DeviceNum {
	if len(d.Assignment) > 0 {
		return d.Assignment[0]
	}
	return 0
}

var errBuilt = errors.New("the graph has been built")

// Inspect builds a graph that is never compiled.
func (d *Device) Inspect(args []shapes.Shape, build func(g *graph.Graph, args []*graph.Node)) {
	exec := d.newExec(func(g *graph.Graph, args []*graph.Node) []*graph.Node {
		build(g, args)
		panic(errBuilt)
	})
	defer exec.Finalize()
	if _, err := exec.Compile(args...); !errors.Is(err, errBuilt) {
		panic(err)
	}
}

// Reset frees the graphs.
func (d *Device) Reset() {
	for _, exec := range d.execs {
		exec.Finalize()
	}
	clear(d.execs)
	clear(d.hosted)
}

type donated struct{ *tensors.Tensor }

// Donate makes arguments whose memory the graph may reuse. The tensors cannot be used afterwards.
func Donate(values ...*tensors.Tensor) []any {
	return xslices.Map(values, func(value *tensors.Tensor) any { return donated{value} })
}

// Lend makes arguments of tensors that the graph only reads.
func Lend(values ...*tensors.Tensor) []any {
	args := make([]any, len(values))
	for i, value := range values {
		args[i] = value
	}
	return args
}

// Recycle frees large tensors. The go backend reuses a buffer only if it is given to a graph, and else leaves it to the
// garbage collector, which lets the heap double.
func (d *Device) Recycle(values []*tensors.Tensor) {
	if len(values) == 0 || !IsGo(d.Backend) {
		Free(values...)
		return
	}
	d.RunCompiled("recycling", nil, Donate(values...), func(g *graph.Graph, _ []*graph.Node) []*graph.Node {
		return []*graph.Node{graph.Const(g, false)}
	})
}

// Copy copies variables on the device. The variant tells their lists apart.
func (d *Device) Copy(variant any, variables []*model.Variable) []*tensors.Tensor {
	return d.Run("copying", variant, nil, func(g *graph.Graph, _ []*graph.Node) (values []*graph.Node) {
		for _, v := range variables {
			values = append(values, graph.Identity(v.NodeValue(g)))
		}
		return values
	})
}

// Own finds one of the adapter's variables, or creates it as a scalar.
func (d *Device) Own(path string, dtype dtypes.DType, initial float64) *model.Variable {
	v := d.Store.GetVariable(path)
	if v == nil {
		v = d.Store.VariableWithValue(path, shapes.CastAsDType(initial, dtype))
	}
	// gomlx loads every variable as trainable.
	return v.SetTrainable(false)
}

// IsGo reports whether the backend is gomlx's pure Go one.
func IsGo(backend compute.Backend) bool { return backend.String() == "go" }

// Must panics with an error.
func Must(err error) {
	if err != nil {
		panic(err)
	}
}

// Check is Must for a call that has a result.
func Check[T any](result T, err error) T {
	Must(err)
	return result
}

// Free frees tensors.
func Free(values ...*tensors.Tensor) {
	for _, value := range values {
		Must(value.FinalizeAll())
	}
}

// Scalar reads a tensor of one number.
func Scalar(t *tensors.Tensor) float64 { return shapes.ConvertTo[float64](t.Value()) }

// Reads counts the calls of Read, for tests.
var Reads atomic.Int64

// Read moves a tensor of float32 or float64 to the host.
func Read(t *tensors.Tensor) []float64 {
	defer Free(t)
	Reads.Add(1)
	if t.DType() == dtypes.Float64 {
		return tensors.MustCopyFlatData[float64](t)
	}
	values := make([]float64, t.Size())
	tensors.MustConstFlatData(t, func(flat []float32) {
		for i, value := range flat {
			values[i] = float64(value)
		}
	})
	return values
}

// Swap exchanges the values of two variables.
func Swap(a, b *model.Variable) {
	first, second := a.MustValue(), b.MustValue()
	Must(a.SetValuePreservingOld(second))
	Must(b.SetValuePreservingOld(first))
}
