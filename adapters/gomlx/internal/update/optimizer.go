// Package update runs the program's own optimizer at the decided rate.
package update

import (
	"fmt"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/private"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
	"github.com/estune/estune/pkg/chain"
)

// Optimizer is the program's optimizer, and what is known of it.
type Optimizer struct {
	optimizer.Interface
	// Form is how the chain is to see it.
	Form chain.Optimizer
	// State holds the paths of the variables that updates change, besides the weights.
	State []string
	// IsWatched says that the chain chooses no step size, so an update must be plain gomlx's bit for bit.
	IsWatched bool

	device *device.Device
	direct optimizer.Interface
	// decays says that the program's own rate falls as 1/√step, which Interface leaves out, as it does Adam's backoff.
	decays    bool
	adam      *private.Adam
	lossDType dtypes.DType
	// hooksSetRate has an entry for each kind of update that has been prepared.
	hooksSetRate map[kind]bool
}

// Form is an optimizer as the chain is to see it, and Direct the same with no momentum, if it can be averaged.
type Form struct {
	chain.Optimizer
	Direct optimizer.Interface
}

// kind is all that an update's graph depends on.
type kind struct {
	set   *weights.Set
	hooks string
}

// New knows the forms of gomlx's SGD and Adam. Any other optimizer has the given one.
func New(on *device.Device, opt optimizer.Interface, form Form) *Optimizer {
	o := &Optimizer{Interface: opt, Form: form.Optimizer, direct: form.Direct, device: on, adam: private.AdamOf(opt), hooksSetRate: map[kind]bool{}}
	// train.NewTrainer deletes the learning rate variable, so whatever is there next is the program's.
	device.Must(on.Store.DeleteVariable(shownPath))
	device.Must(on.Store.DeleteVariable(hiddenPath))
	if sgd, ok := opt.(*optimizer.SGDConfig); ok {
		steady := *sgd
		o.Interface, o.Form, o.decays = steady.WithDecay(false), chain.Optimizer{}, private.Decays(sgd)
		o.direct = o.Interface
	} else if o.adam != nil {
		o.direct = private.WithoutMomentum(private.WithoutBackoff(opt))
		if o.Interface, o.Form = private.WithoutBackoff(opt), (chain.Optimizer{Preconditioned: true}); !o.adam.RMSProp {
			o.Form.Momentum, o.Form.Dampening = o.adam.Beta1, o.adam.Beta1
		}
	}
	return o
}

// Reset forgets what was prepared, as the optimizer's parameters may have changed.
func (o *Optimizer) Reset() { clear(o.hooksSetRate) }

// Hooks are a model's train.AddPerStepUpdateGraphFn functions, by their scopes.
type Hooks struct {
	scopes []string
	fns    []train.ModelGraphFn
	key    string
}

// Defer takes the optimizer's place in the trainer's graph. It returns the program's own rate, and the hooks that the
// trainer would run next: they must wait for the update.
func (o *Optimizer) Defer(set *weights.Set, loss *graph.Node) (ownRate *graph.Node, hooks Hooks) {
	store, g := o.device.Store, loss.Graph()
	for param := range store.IterGraphParams(g) {
		if fn, ok := param.Value.(train.ModelGraphFn); ok && param.Key == train.TrainerPerStepUpdateGraphFnParamKey {
			hooks = Hooks{append(hooks.scopes, param.Scope), append(hooks.fns, fn), hooks.key + param.Scope + "\n"}
		}
	}
	for _, scope := range hooks.scopes {
		store.Scope(scope).SetGraphParam(g, train.TrainerPerStepUpdateGraphFnParamKey, nil)
	}
	o.lossDType = loss.DType()
	o.Prepare(set, hooks)
	return o.ownRateGraph(g), hooks
}

// Prepare builds, once, an update that is never run. That creates the optimizer's variables, shows which they are, and
// shows whether the optimizer follows the learning rate variable.
func (o *Optimizer) Prepare(set *weights.Set, hooks Hooks) {
	if _, ok := o.hooksSetRate[kind{set, hooks.key}]; ok {
		return
	}
	if o.lossDType == dtypes.InvalidDType {
		// A resumed update is being made before any batch.
		o.lossDType = o.ownRate().DType()
	}
	var refusal error
	o.device.Inspect(nil, func(g *graph.Graph, _ []*graph.Node) { refusal = o.inspect(g, set, hooks) })
	device.Must(refusal)
}

func (o *Optimizer) inspect(g *graph.Graph, set *weights.Set, hooks Hooks) error {
	var gradients []*graph.Node
	for _, w := range set.Weights {
		gradients = append(gradients, graph.OnePlus(w.NodeValue(g)))
	}
	o.stepGraph(o.Interface, set, gradients, graph.ScalarOne(g, o.lossDType))
	rate, step := o.device.Store.GetVariable(ratePath), optimizer.GetGlobalStepVar(o.device.Store)
	if rate == nil || rate.ChangedInGraph(g) || slices.ContainsFunc(set.Weights, func(w *weights.Weight) bool {
		return w.ChangedInGraph(g) && !device.DependsOn(w.NodeValue(g), rate.NodeValue(g))
	}) {
		return fmt.Errorf("estune: the optimizer %T does not follow the learning rate variable: every weight's update must be "+
			"proportional to the optimizer.LearningRateVar of the root scope, and a schedule that sets it belongs in the model", o.Interface)
	}
	hooks.run(g)
	o.hooksSetRate[kind{set, hooks.key}] = rate.ChangedInGraph(g)
	for v := range device.Changed(g) {
		if v != rate && v != step && !slices.Contains(set.Paths, v.Path()) && !slices.Contains(o.State, v.Path()) {
			o.State = append(o.State, v.Path())
		}
	}
	return nil
}

// Apply makes a prepared update. It takes over the gradients.
func (o *Optimizer) Apply(set *weights.Set, hooks Hooks, gradients []*tensors.Tensor, d *chain.Decision, loss float64) {
	rateVar := o.device.Store.GetVariable(ratePath)
	args, name := append(device.Donate(gradients...), shapes.CastAsDType(d.StepSize, rateVar.DType())), "updating"
	isAveraged := d.Average.IsSet()
	if isAveraged {
		args, name = append(args, shapes.CastAsDType(d.Average.Push, rateVar.DType()), shapes.CastAsDType(d.Average.Fade, rateVar.DType())), "averaging"
	}
	if o.Form.Measured {
		// Only such an optimizer may read the loss.
		args = append(args, shapes.CastAsDType(loss, o.lossDType))
	}
	run := o.device.Run
	if o.IsWatched && !device.IsGo(o.device.Backend) {
		// XLA rounds in its own way.
		run = o.device.RunCompiled
	}
	run(name, kind{set, hooks.key}, args, func(_ *graph.Graph, args []*graph.Node) []*graph.Node {
		s := step{rate: args[len(set.Weights)], loss: graph.ConvertDType(args[len(args)-1], o.lossDType)}
		if isAveraged {
			s.push, s.fade = args[len(args)-2], args[len(args)-1]
		}
		o.updateGraph(set, hooks, args, s)
		return nil
	})
}

// step holds the scalars of one update. It has a push and a fade if it is averaged.
type step struct{ rate, loss, push, fade *graph.Node }

// updateGraph runs the optimizer and then the hooks, at a global step that has been counted already.
func (o *Optimizer) updateGraph(set *weights.Set, hooks Hooks, gradients []*graph.Node, s step) {
	g, rateVar, stepVar := s.rate.Graph(), o.device.Store.GetVariable(ratePath), optimizer.GetGlobalStepVar(o.device.Store)
	programRate, globalStep := rateVar.NodeValue(g), stepVar.NodeValue(g)
	rateVar.SetNodeValue(device.As(s.rate, programRate))
	// The optimizer will count it again.
	stepVar.SetNodeValue(graph.MaxScalar(graph.AddScalar(globalStep, -1), 0))
	if s.push != nil {
		averageGraph(set, s.push, s.fade, func() { o.stepGraph(o.direct, set, gradients, s.loss) })
	} else {
		o.stepGraph(o.Interface, set, gradients, s.loss)
	}
	stepVar.SetNodeValue(globalStep)
	if o.hooksSetRate[kind{set, hooks.key}] {
		// They are the program's own schedule.
		rateVar.SetNodeValue(programRate)
	} else {
		defer rateVar.SetNodeValue(programRate)
	}
	hooks.run(g)
}

// stepGraph hands the optimizer a loss that has the given value and gradients. Plain gomlx calls UpdateGraph too: not
// every optimizer has UpdateGraphWithGradients, and one that embeds another may have changed only the first.
func (o *Optimizer) stepGraph(opt optimizer.Interface, set *weights.Set, gradients []*graph.Node, loss *graph.Node) {
	g, scope := loss.Graph(), o.device.Store.RootScope()
	scope.SetTraining(g, true)
	for i, w := range set.Weights {
		// Another task's graph may have frozen it since.
		defer w.SetTrainable(w.Trainable)
		x := graph.IdentityWithCustomGradient(w.SetTrainable(true).NodeValue(g), func(_, _ *graph.Node) *graph.Node { return gradients[i] })
		sum := device.As(graph.ReduceAllSum(x), loss)
		loss = graph.Add(loss, graph.Sub(sum, graph.StopGradient(sum)))
	}
	opt.UpdateGraph(scope, g, loss)
}

func (h Hooks) run(g *graph.Graph) {
	for i, fn := range h.fns {
		fn(model.GetStore(g).Scope(h.scopes[i]), g)
	}
}
