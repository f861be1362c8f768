package gomlx

import (
	"errors"
	"fmt"
	"iter"
	"strings"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"
)

// variant is the Batch.Spec that the train.Trainer sees, and so selects its graph.
type variant struct {
	spec    any
	samples samplesWanted
}

// executor is one of the train.Trainer's, for training.
type executor struct {
	*model.Exec
	isCaught bool
}

// pass describes one of the train.Trainer's graphs. Its results are the gradients of set, those of samples, and sums.
type pass struct {
	set *weightSet
	// samples is what the graph measures of the single samples, and limits why it could not measure more.
	samples samplesWanted
	limits  sampleLimits
	// statistics are the paths of the other variables that the model changes, such as batch-norm averages.
	statistics []string
	// afterUpdate are the model's train.AddPerStepUpdateGraphFn functions, and afterUpdateKey their scopes.
	afterUpdate    []scopedGraphFn
	afterUpdateKey string
}

type scopedGraphFn struct {
	scope string
	fn    train.ModelGraphFn
}

const (
	// resultMark is the log message of a pass's results. Logged nodes are the one way out of a train.Trainer's graph
	// that needs no variable of a fixed shape.
	resultMark  = "estune result"
	ownRatePath = ownScope + "/own_rate"
)

var errNotWired = errors.New("estune: this step would train nothing: call the estune Trainer's own TrainStep, " +
	"or run the loop from its NewLoop on a data set wrapped by its Dataset")

func (t *Trainer) modelGraph(scope *model.Scope, spec any, inputs []*graph.Node) []*graph.Node {
	switch stated := spec.(type) {
	case variant:
		spec = stated.spec
		if stated.samples.variance {
			inputs, t.nodes.factors = inputs[:len(inputs)-1], inputs[len(inputs)-1]
		}
		t.nodes.inputs, t.nodes.labels = inputs, nil
	case *Draw:
		spec = stated.Spec
	}
	return t.modelFn(scope, spec, inputs)
}

func (t *Trainer) watchedLoss() train.LossFn {
	if t.lossFn == nil {
		return nil
	}
	return func(labels, predictions []*graph.Node) *graph.Node {
		t.nodes.labels = labels
		return t.lossFn(labels, predictions)
	}
}

// interceptor is the optimizer that the train.Trainer sees.
type interceptor struct {
	trainer *Trainer
	inner   optimizer.Interface
}

func (i interceptor) UpdateGraph(scope *model.Scope, g *graph.Graph, loss *graph.Node) {
	if !i.trainer.inFlight {
		panic(errNotWired)
	}
	i.trainer.passes[g.GraphId()] = i.trainer.passGraph(scope, g, loss)
}

// UpdateGraphWithGradients lets train.Trainer.AccumulateGradients pass, so that the first step can say what to call.
func (interceptor) UpdateGraphWithGradients(*model.Scope, []*graph.Node, dtypes.DType) {
	panic(errForeignAccumulation)
}

func (i interceptor) Clear(scope *model.Scope) error { return i.inner.Clear(scope) }

func (t *Trainer) passGraph(scope *model.Scope, g *graph.Graph, loss *graph.Node) *pass {
	t.catchResults()
	must(checkBatchNorm(scope, loss))
	p := &pass{set: t.trainedSet(scope, g)}
	t.rule.describe(&t.programs, p.set, loss.DType())
	values := make([]*graph.Node, len(p.set.weights))
	for i, w := range p.set.weights {
		values[i] = w.NodeValue(g)
	}
	results, rate := t.gradientsGraph(p, loss, values), t.rule.ownRate(scope, loss)
	for i, result := range results {
		if i < len(values) {
			optimizer.TraceNaNInGradients(scope, p.set.weights[i].Variable, result)
		}
		results[i] = graph.Identity(result)
		results[i].SetLogged(resultMark)
	}
	summed := results[:len(values)]
	if isGo(g.Backend()) {
		summed = nil // See takeSums.
	}
	t.withSample(passSumsGraph(loss, rate, summed), p.set, summed).SetLogged(resultMark)
	p.statistics = keepStatisticsFinite(scope, loss)
	scope.Store().VariableWithValue(ownRatePath, shapes.CastAsDType(0, rate.DType())).SetTrainable(false).SetNodeValue(graph.Identity(rate))
	p.deferAfterUpdate(scope.Store(), g)
	return p
}

func (t *Trainer) trainedSet(scope *model.Scope, g *graph.Graph) *weightSet {
	var paths []string
	for _, v := range trainedBy(scope, g) {
		switch {
		case v.DType().IsComplex():
			panic(fmt.Errorf("estune: the variable %s is complex, and only real weights can be tuned", v.Path()))
		case v.DType().IsFloat():
			paths = append(paths, v.Path())
		default:
			// gomlx loads its random state from a checkpoint as trainable.
			v.SetTrainable(false)
		}
	}
	if len(paths) == 0 {
		panic(errors.New("estune: the model has no trainable variables"))
	}
	return t.weights.set(paths)
}

// deferAfterUpdate takes the functions that the train.Trainer would run next, as the update is still to come.
func (p *pass) deferAfterUpdate(store *model.Store, g *graph.Graph) {
	for param := range store.IterGraphParams(g) {
		if fn, ok := param.Value.(train.ModelGraphFn); ok && param.Key == train.TrainerPerStepUpdateGraphFnParamKey {
			p.afterUpdate = append(p.afterUpdate, scopedGraphFn{param.Scope, fn})
			p.afterUpdateKey += param.Scope + "\n"
		}
	}
	for _, after := range p.afterUpdate {
		store.Scope(after.scope).SetGraphParam(g, train.TrainerPerStepUpdateGraphFnParamKey, nil)
	}
}

// keepStatisticsFinite undoes what the model does to its other variables, such as batch-norm averages, in a step
// that is not finite. It returns their paths.
func keepStatisticsFinite(scope *model.Scope, loss *graph.Node) (paths []string) {
	for v, before := range changedVariables(scope.Store(), loss.Graph()) {
		if v.Trainable || !v.DType().IsFloat() || strings.HasPrefix(v.Path(), "/"+optimizer.Scope+"/") {
			continue
		}
		after := v.NodeValue(loss)
		finite := graph.LogicalAnd(graph.IsFinite(loss), graph.LogicalAll(graph.IsFinite(after)))
		v.SetNodeValue(graph.Where(finite, after, before))
		if !strings.HasPrefix(v.Path(), "/"+metric.Scope+"/") {
			paths = append(paths, v.Path())
		}
	}
	return paths
}

// changedVariables yields the variables that g has changed so far, each with the value that it came in with.
func changedVariables(store *model.Store, g *graph.Graph) iter.Seq2[*model.Variable, *graph.Node] {
	return func(yield func(*model.Variable, *graph.Node) bool) {
		for handle := range g.NumParameters() {
			parameter := g.GetParameterByHandle(graph.ParameterHandle(handle))
			name := parameter.GetParameterName()
			if !strings.HasPrefix(name, "/") {
				continue
			}
			if v := store.GetVariable(name); v != nil && v.ChangedInGraph(g) && !yield(v, parameter) {
				return
			}
		}
	}
}

// attach prepares each executor that the train.Trainer makes.
func (t *Trainer) attach(exec *model.Exec, kind train.GraphType) {
	// Every batch shape is a graph, and gomlx refuses the 33rd.
	exec.SetMaxCache(-1)
	if kind != train.TrainType || !t.inFlight {
		return
	}
	t.programs.devices = exec.DeviceAssignment()
	if t.executors[t.batch.variant] != nil {
		// ResetComputationGraphs was called, so the model or the optimizer's parameters may have changed.
		clear(t.executors)
		clear(t.passes)
		t.programs.reset()
		t.state.Pending.Probing = false
	}
	t.executors[t.batch.variant] = &executor{Exec: exec}
}

// catchResults has the executor hand a pass's results over. It waits for the first graph so as to come before any
// logger of the program's: gomlx's NaN logger drops nodes that are not its own.
func (t *Trainer) catchResults() {
	exec := t.executors[t.batch.variant]
	if exec == nil || exec.isCaught {
		return
	}
	exec.isCaught = true
	next := exec.GetNodeLogger()
	exec.SetNodeLogger(func(g *graph.Graph, messages []string, values []*tensors.Tensor, nodes []graph.NodeId) {
		var otherMessages []string
		var otherValues []*tensors.Tensor
		var otherNodes []graph.NodeId
		for i, message := range messages {
			if message == resultMark {
				t.batch.pass, t.batch.results = t.passes[g.GraphId()], append(t.batch.results, values[i])
				continue
			}
			otherMessages, otherValues, otherNodes = append(otherMessages, message), append(otherValues, values[i]), append(otherNodes, nodes[i])
		}
		if next != nil && len(otherMessages) > 0 && t.batch.rehearsal == nil {
			next(g, otherMessages, otherValues, otherNodes)
		}
	})
}
