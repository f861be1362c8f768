package gomlx

import (
	"errors"
	"slices"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"

	"github.com/estune/estune/pkg/chain"
)

// rehearsal is a run of the train.Trainer's graph that is to leave no trace.
type rehearsal struct {
	inputs []shapes.Shape
	// changed are the variables that the graph changes, and values what they held before it.
	changed []*model.Variable
	values  []*tensors.Tensor
}

// probe returns the batch's gradient at the weights before the last update.
func (t *Trainer) probe(batch train.Batch) (gradients []*tensors.Tensor) {
	set := t.state.Previous.set
	set.swap(previous)
	defer set.swap(previous)
	t.withoutTrace(batch, func(b *flight) {
		gradients = b.results[:len(b.pass.set.weights)]
		free(b.results[len(gradients):])
	})
	return gradients
}

// keptLoss returns the batch's loss at the kept weights. Like the step's own, it counts as infinite if the gradient is.
func (t *Trainer) keptLoss(batch train.Batch) (loss float64) {
	defer t.state.Good.lend(t.Store(), t.state.Origin.set)()
	t.withoutTrace(batch, func(b *flight) {
		t.takeSums()
		free(b.results)
		if loss = b.sums[batchLoss]; !chain.IsFinite(loss + b.sums[gradNormSq]) {
			loss = chain.MaxMagnitude
		}
	})
	return loss
}

// withoutTrace makes a pass and hands its results to take. It changes no variable, so the step that follows has the same
// dropout masks, and the batch-norm averages see the batch once.
//
// It runs the step's own graph: on XLA, compiling the model a second time can cost more than all the probes of a run.
func (t *Trainer) withoutTrace(batch train.Batch, take func(*flight)) {
	b, r := &t.batch, &rehearsal{}
	b.rehearsal = r
	defer func() {
		for i, value := range r.values {
			must(r.changed[i].SetValue(value))
		}
		b.rehearsal, b.pass, b.results, b.sums = nil, nil, nil, nil
	}()
	metrics, err := t.rehearse(batch)
	must(err)
	free(metrics)
	b.checkResults()
	take(b)
}

func (t *Trainer) rehearse(batch train.Batch) ([]*tensors.Tensor, error) {
	r := t.batch.rehearsal
	var args []any
	for _, value := range slices.Concat(batch.Inputs, batch.Labels) {
		args, r.inputs = append(args, value), append(r.inputs, value.Shape())
	}
	if e := t.executors[t.batch.variant]; e != nil && t.rememberChanged(e.Exec) {
		return e.Call(args...)
	}
	// Only a step makes a new executor, and it frees its batch. A handler added now comes after the program's own.
	t.OnExecCreation(func(exec *model.Exec, _ train.GraphType) {
		if t.batch.rehearsal == r {
			t.rememberChanged(exec)
		}
	})
	batch.Inputs, batch.Labels = clones(batch.Inputs), clones(batch.Labels)
	return t.Trainer.TrainStep(batch)
}

// rememberChanged is false if the executor has been reset.
func (t *Trainer) rememberChanged(exec *model.Exec) bool {
	r := t.batch.rehearsal
	g, err := exec.Compile(r.inputs...)
	if errors.Is(err, model.ErrExecFinalized) {
		return false
	}
	must(err)
	var paths string
	for v := range t.Store().IterVariables() {
		if v.ChangedInGraph(g) {
			r.changed, paths = append(r.changed, v), paths+v.Path()+"\n"
		}
	}
	r.values = t.programs.run(programKey{name: "remembering", variant: paths}, nil,
		func(_ *model.Scope, g *graph.Graph, _ []*graph.Node) (values []*graph.Node) {
			for _, v := range r.changed {
				values = append(values, graph.Identity(v.NodeValue(g)))
			}
			return values
		})
	return true
}

func clones(values []*tensors.Tensor) []*tensors.Tensor {
	copies := make([]*tensors.Tensor, len(values))
	for i, value := range values {
		var err error
		copies[i], err = value.LocalClone()
		must(err)
	}
	return copies
}
