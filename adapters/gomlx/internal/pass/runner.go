// Package pass takes a batch through gomlx's own trainer, whose graph computes the gradient. It leaves the weights alone,
// unless it is given a plan.
package pass

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gomlx/compute/support/xslices"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/update"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/reduce"
)

// The ways in which a program can go round the adapter.
var (
	ErrNotWired = errors.New("estune: this step would train nothing: call the estune Trainer's own TrainStep, " +
		"or run the loop from its NewLoop on a data set wrapped by its Dataset")
	ErrForeignAccumulation = errors.New("estune: call AccumulateGradients on the estune Trainer; " +
		"the train.Trainer's own gives unequal batches equal weight, and a wrong step when its count changes")
	errUnfinished = errors.New("estune: a batch was drawn before the last one's step was made; while a loop runs, " +
		"only it may read the wrapped data set")
)

// Program is what train.NewTrainer takes of the user's.
type Program struct {
	Model                     train.ModelFn
	Loss                      train.LossFn
	TrainMetrics, EvalMetrics []metric.Interface
	// DrawOf reads a batch's Spec.
	DrawOf func(spec any) Draw
}

// Draw is the adapter's public Draw.
type Draw struct {
	Spec             any
	Size, Population int
	Independent      bool
	Inclusion        []float64
}

// Result is what a pass has found. Its tensors belong to whoever gets it.
type Result struct {
	Layout
	Draw  Draw
	Empty bool
	// Gradients and Squares have a tensor for each weight of the Set.
	Gradients, Squares    []*tensors.Tensor
	Loss, OwnRate, NormSq float64
	// Sample is that of weights.Set.Sample, if the optimizer is measured.
	Sample      []float64
	SampleGrads [][]float64
}

// Runner makes one pass at a time: Begin, any number of Repeats, the Trainer's step, and End.
type Runner struct {
	Trainer *train.Trainer
	// Statistics holds the paths of the variables that passes change, such as batch-norm averages.
	Statistics []string

	device    *device.Device
	index     *weights.Index
	optimizer *update.Optimizer
	program   Program
	executors map[variant]*executor
	layouts   map[graph.GraphId]Layout
	// latest is the layout of the last pass, and witness a graph that lives until the Trainer's are reset.
	latest  Layout
	witness *graph.Graph
	// current is the batch between Begin and End.
	current *batch
}

// variant is the Batch.Spec that the train.Trainer sees, and so selects its graph.
type variant struct {
	spec    any
	samples Samples
	planned update.Planned
}

// executor is one of the train.Trainer's, for training.
type executor struct {
	*model.Exec
	isCaught bool
}

type batch struct {
	train.Batch
	draw    Draw
	rows    int
	variant variant
	// inputs and labels are its nodes, if a graph is being built. The input that was added holds a variance's factors, or a plan.
	inputs, labels []*graph.Node
	added          *graph.Node
	// layout and outputs come from the graph that has run.
	layout   Layout
	outputs  []*tensors.Tensor
	isRepeat bool
}

// NewRunner builds the train.Trainer.
func NewRunner(on *device.Device, index *weights.Index, optimizer *update.Optimizer, program Program) *Runner {
	r := &Runner{
		device: on, index: index, optimizer: optimizer, program: program,
		executors: map[variant]*executor{}, layouts: map[graph.GraphId]Layout{},
	}
	var loss train.LossFn
	if program.Loss != nil {
		loss = r.lossGraph
	}
	r.Trainer = train.NewTrainer(on.Backend, on.Store, train.ModelFn(r.modelGraph), loss, standIn{r}, program.TrainMetrics, program.EvalMetrics)
	r.Trainer.WithMaxExecutors(variantsPerSpec * train.DefaultMaxExecutors).OnExecCreation(r.attach)
	return r
}

// WasReset reports, once, that the program has called ResetComputationGraphs.
func (r *Runner) WasReset() bool {
	if r.witness == nil || r.witness.IsValid() {
		return false
	}
	clear(r.executors)
	clear(r.layouts)
	r.witness = nil
	return true
}

// Begin returns the batch to give to the Trainer, unless it is empty. Of the measurements that are asked for, the pass
// takes those of single samples.
func (r *Runner) Begin(given train.Batch, asked chain.Measure) (_ train.Batch, empty bool, err error) {
	if r.current != nil {
		return given, false, errUnfinished
	}
	b := &batch{Batch: given, draw: r.program.DrawOf(given.Spec)}
	if err := b.count(); err != nil {
		return given, false, fmt.Errorf("estune: %w", err)
	}
	b.askOfSamples(asked, r.latest.Limits)
	if r.current = b; b.rows == 0 {
		return given, true, given.Finalize()
	}
	return b.Batch, false, nil
}

// Size is that of the batch in hand.
func (r *Runner) Size() int { return r.current.draw.Size }

// Plan returns the batch again, for a pass that makes the update too. Nothing may have been asked of it.
func (r *Runner) Plan(plan chain.Plan, ready *weights.Set) train.Batch {
	b := r.current
	b.variant.planned = update.Planned{Ready: ready, IsAveraged: plan.Average.IsSet()}
	b.Spec, b.Inputs = b.variant, append(slices.Clip(b.Inputs), update.PlanInput(plan))
	return b.Batch
}

// count finds the batch's rows, which are its size unless its Draw gives one.
func (b *batch) count() error {
	if len(b.Inputs) > 0 {
		if b.Inputs[0] == nil || b.Inputs[0].Rank() == 0 {
			return errors.New("the batch's first input must have the samples along its first axis")
		}
		b.rows = b.Inputs[0].Shape().Dim(0)
	}
	if b.draw.Size == 0 {
		b.draw.Size = b.rows
	}
	switch {
	case b.draw.Size < 1:
		return errors.New("the batch has no samples, and no Draw that gives its expected size")
	case b.draw.Population < 0:
		return fmt.Errorf("the batch's Draw has the population %d", b.draw.Population)
	case len(b.draw.Inclusion) > b.rows:
		return fmt.Errorf("the batch's Draw has %d inclusion probabilities for %d rows", len(b.draw.Inclusion), b.rows)
	}
	return nil
}

// IsBusy reports whether a pass has begun and not ended.
func (r *Runner) IsBusy() bool { return r.current != nil }

// Abandon forgets the pass.
func (r *Runner) Abandon() { r.current = nil }

// End returns what the Trainer's step has found. It has no Set if the batch is empty and the model not yet built.
func (r *Runner) End() Result {
	defer r.Abandon()
	result := r.result()
	r.latest = result.Layout
	return result
}

// Repeat runs the batch at whatever the weights now are. It changes no variable, so the step that follows has the same
// dropout masks, and the batch-norm averages see the batch once.
//
// It runs the step's own graph: on XLA, compiling the model a second time can cost more than all the probes of a run.
func (r *Runner) Repeat() Result {
	b := r.current
	if b.rows == 0 {
		return r.result()
	}
	args := slices.Concat(b.Inputs, b.Labels)
	var changed []*model.Variable
	var before []*tensors.Tensor
	remember := func(exec *model.Exec) {
		g := device.Check(exec.Compile(xslices.Map(args, (*tensors.Tensor).Shape)...))
		var paths string
		for v := range device.Changed(g) {
			changed, paths = append(changed, v), paths+v.Path()+"\n"
		}
		before = r.device.Copy(paths, changed)
	}
	b.isRepeat = true
	defer func() {
		for i, value := range before {
			device.Must(changed[i].SetValue(value))
		}
		b.isRepeat = false
	}()
	if exec := r.executors[b.variant]; exec != nil {
		remember(exec.Exec)
		device.Free(device.Check(exec.Call(device.Lend(args...)...))...)
		return r.result()
	}
	// Only a step makes a new executor, and it frees its batch. A handler added now comes after the program's own.
	r.Trainer.OnExecCreation(func(exec *model.Exec, _ train.GraphType) {
		if before == nil {
			remember(exec)
		}
	})
	device.Free(device.Check(r.Trainer.TrainStep(train.Batch{Spec: b.Spec, Inputs: clones(b.Inputs), Labels: clones(b.Labels)}))...)
	return r.result()
}

func clones(values []*tensors.Tensor) (copies []*tensors.Tensor) {
	for _, value := range values {
		copies = append(copies, device.Check(value.LocalClone()))
	}
	return copies
}

// result takes the outputs of the graph that has run.
func (r *Runner) result() Result {
	b := r.current
	if b.rows == 0 {
		return r.emptyResult()
	}
	if b.outputs == nil {
		panic(errors.New("the gradients did not arrive: the node logger of one of the trainer's executors was replaced"))
	}
	set := b.layout.Set
	sums, outputs := device.Read(b.outputs[0]), b.outputs[1:]
	result := Result{Layout: b.layout, Draw: b.draw}
	if b.outputs = nil; !result.IsPlanned {
		result.Gradients = outputs[:len(set.Weights):len(set.Weights)]
		b.readSamples(&result, outputs[len(set.Weights):])
	}
	for i, gradient := range result.Gradients {
		if r.isSummedInPlace(&b.layout, i) {
			tensors.MustConstFlatData(gradient, func(flat []float32) { sums[2] += reduce.GradNormSq(flat, nil) })
		}
	}
	result.Loss, result.OwnRate, result.NormSq, result.Sample = sums[0], sums[1], sums[2], sums[3:]
	return result
}

func (r *Runner) emptyResult() Result {
	result := Result{Layout: r.latest, Draw: r.current.draw, Empty: true}
	result.IsPlanned = false
	if result.Samples = (Samples{Noise: r.current.variant.samples.Noise}); result.Set != nil {
		result.Gradients = result.Set.Zeros()
	}
	return result
}

// attach prepares each executor that the train.Trainer makes.
func (r *Runner) attach(exec *model.Exec, kind train.GraphType) {
	// Every batch shape is a graph, and gomlx refuses the 33rd.
	exec.SetMaxCache(-1)
	if kind == train.TrainType && r.current != nil {
		r.device.Assignment, r.executors[r.current.variant] = exec.DeviceAssignment(), &executor{Exec: exec}
	}
}

// catchOutputs has the executor hand a pass's outputs over. It waits for the first graph so as to come before any logger
// of the program's: gomlx's NaN logger drops nodes that are not its own.
func (r *Runner) catchOutputs(exec *executor) {
	if exec == nil || exec.isCaught {
		return
	}
	exec.isCaught = true
	next := exec.GetNodeLogger()
	exec.SetNodeLogger(func(g *graph.Graph, messages []string, values []*tensors.Tensor, nodes []graph.NodeId) {
		b := r.current
		var otherMessages []string
		var otherValues []*tensors.Tensor
		var otherNodes []graph.NodeId
		for i, message := range messages {
			if message != outputMark {
				otherMessages, otherValues, otherNodes = append(otherMessages, message), append(otherValues, values[i]), append(otherNodes, nodes[i])
			} else if b != nil {
				b.layout, b.outputs = r.layouts[g.GraphId()], append(b.outputs, values[i])
			}
		}
		if next != nil && otherMessages != nil && (b == nil || !b.isRepeat) {
			next(g, otherMessages, otherValues, otherNodes)
		}
	})
}
