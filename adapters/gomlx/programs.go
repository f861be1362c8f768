package gomlx

import (
	"fmt"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/support/exceptions"
)

// programs compiles and runs the graphs that the adapter adds to the trainer's. None holds the model, so a change in
// what is measured compiles quickly.
type programs struct {
	backend compute.Backend
	store   *model.Store
	devices []compute.DeviceNum
	execs   map[programKey]*model.Exec
}

// programKey has all that a graph depends on besides the shapes of its arguments.
type programKey struct {
	name string
	set  *weightSet
	// variant is any comparable value.
	variant any
}

type graphFn func(scope *model.Scope, g *graph.Graph, args []*graph.Node) []*graph.Node

// run panics on an error, as gomlx's graph code does.
func (p *programs) run(key programKey, args []any, build graphFn) []*tensors.Tensor {
	exec := p.execs[key]
	if exec == nil {
		var err error
		exec, err = model.NewExecCanonical(p.backend, p.store, model.CanonicalExecGraphFn(build), -1, -1, false, true, true)
		must(err)
		exec.WithName("estune " + key.name).SetMaxCache(-1).SetNodeLogger(nil)
		if p.devices != nil {
			exec.WithDeviceAssignment(p.devices)
		}
		if p.execs == nil {
			p.execs = map[programKey]*model.Exec{}
		}
		p.execs[key] = exec
	}
	results, err := exec.Call(args...)
	if err != nil {
		panic(fmt.Errorf("%s: %w", key.name, err))
	}
	return results
}

// donate appends the tensors as arguments whose memory the graph may reuse. They cannot be used afterwards.
func (p *programs) donate(args []any, values ...*tensors.Tensor) []any {
	var device compute.DeviceNum
	if len(p.devices) > 0 {
		device = p.devices[0]
	}
	for _, value := range values {
		donated, err := graph.DonateTensorBuffer(value, p.backend, device)
		must(err)
		args = append(args, donated)
	}
	return args
}

// discard empties slots. The go backend reuses a buffer only if it is given to a graph, and else leaves it to the
// garbage collector, which lets the heap double.
func (p *programs) discard(set *weightSet, kept ...slot) {
	var values []*tensors.Tensor
	for _, w := range set.weights {
		for _, k := range kept {
			if w.has(k) {
				values = append(values, w.take(k))
			}
		}
	}
	if len(values) == 0 || !isGo(p.backend) {
		free(values)
		return
	}
	p.run(programKey{name: "discarding"}, p.donate(nil, values...),
		func(_ *model.Scope, g *graph.Graph, _ []*graph.Node) []*graph.Node {
			return []*graph.Node{graph.Const(g, false)}
		})
}

func (p *programs) reset() {
	for _, exec := range p.execs {
		exec.Finalize()
	}
	p.execs = nil
}

func isGo(backend compute.Backend) bool { return backend.String() == "go" }

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func free(values []*tensors.Tensor) {
	for _, value := range values {
		must(value.FinalizeAll())
	}
}

// guarded turns a panic of gomlx's into an error. What was being done is half done, so no step may follow.
func (t *Trainer) guarded(do func()) error {
	if err := exceptions.TryCatch[error](do); err != nil {
		t.err = fmt.Errorf("estune: %w", err)
	}
	return t.err
}
