package gomlx

import (
	"errors"
	"fmt"
	"path"
	"reflect"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/support/exceptions"

	"github.com/estune/estune/pkg/chain"
)

// updateRule is what the adapter knows of the program's optimizer.
type updateRule struct {
	// optimizer steps by exactly the learning rate variable.
	optimizer optimizer.Interface
	form      chain.Optimizer
	// state holds the paths of the variables that its updates have been seen to change, besides the weights.
	state     []string
	described map[*weightSet]bool
	lossDType dtypes.DType
	// decays says that the program's own rate falls as 1/√step.
	decays bool
	adam   *adamSettings
}

type adamSettings struct {
	scope          string
	beta2, epsilon float64
	adamax         bool
}

// ruleOf reads gomlx's unexported settings by reflection, as they have no accessors.
func ruleOf(opt optimizer.Interface) (rule *updateRule, err error) {
	switch opt := opt.(type) {
	case *Momentum:
		return ruleOf(*opt)
	case Momentum:
		form := chain.Optimizer{Momentum: opt.Beta, Nesterov: opt.Nesterov}
		return &updateRule{optimizer: opt, form: form}, opt.validate()
	}
	unreadable := exceptions.Try(func() {
		switch reflect.TypeOf(opt) {
		case reflect.TypeOf(optimizer.StochasticGradientDescent()):
			rule = sgdRule(*opt.(*optimizer.SGDConfig))
		case reflect.TypeOf(optimizer.Adam().Done()):
			rule = adamRule(opt, reflect.ValueOf(opt).Elem().FieldByName("config").Elem())
		}
	})
	switch {
	case unreadable != nil:
		return nil, fmt.Errorf("cannot read the settings of %T in this release of gomlx: %v", opt, unreadable)
	case rule == nil:
		return &updateRule{optimizer: opt, form: chain.Optimizer{Measured: true}}, nil
	}
	return rule, nil
}

func sgdRule(config optimizer.SGDConfig) *updateRule {
	decays := reflect.ValueOf(config).FieldByName("useDecay").Bool()
	return &updateRule{optimizer: config.WithDecay(false), decays: decays}
}

func adamRule(opt optimizer.Interface, config reflect.Value) *updateRule {
	beta1 := config.FieldByName("beta1").Float()
	if config.FieldByName("rmsProp").Bool() {
		beta1 = 0
	}
	return &updateRule{
		optimizer: opt,
		form:      chain.Optimizer{Momentum: beta1, Dampening: beta1, Preconditioned: true},
		adam: &adamSettings{
			scope:   config.FieldByName("scopeName").String(),
			beta2:   config.FieldByName("beta2").Float(),
			epsilon: config.FieldByName("epsilon").Float(),
			adamax:  config.FieldByName("adamax").Bool(),
		},
	}
}

var ratePath = "/" + optimizer.Scope + "/" + optimizer.ParamLearningRate

// updateGraph hands the optimizer a loss that has the given gradients. Plain gomlx calls UpdateGraph too, and a type
// that embeds another optimizer may have changed only that.
func (r *updateRule) updateGraph(scope *model.Scope, set *weightSet, gradients []*graph.Node) {
	g := gradients[0].Graph()
	scope.SetTraining(g, true)
	loss := graph.ScalarZero(g, r.lossDType)
	for i, w := range set.weights {
		x := graph.IdentityWithCustomGradient(w.NodeValue(g), func(_, _ *graph.Node) *graph.Node { return gradients[i] })
		loss = graph.Add(loss, widen(graph.ReduceAllSum(x), loss))
	}
	r.optimizer.UpdateGraph(scope, g, loss)
}

// describe builds an update that is never run. That creates the optimizer's variables, and shows what it changes.
func (r *updateRule) describe(p *programs, set *weightSet, lossDType dtypes.DType) {
	if r.lossDType = lossDType; r.described[set] {
		return
	}
	built := errors.New("built")
	exec := model.MustNewExec(p.backend, p.store, func(scope *model.Scope, g *graph.Graph) {
		var gradients []*graph.Node
		for _, w := range set.weights {
			gradients = append(gradients, graph.OnePlus(w.NodeValue(g)))
		}
		r.updateGraph(scope, set, gradients)
		rate := p.store.GetVariable(ratePath)
		for v := range changedVariables(p.store, g) {
			if !slices.Contains(set.paths, v.Path()) {
				if v != optimizer.GetGlobalStepVar(scope) {
					r.state = append(r.state, v.Path())
				}
				continue
			}
			feeds := map[graph.NodeId]bool{}
			if markInputs(v.NodeValue(g), feeds); rate == nil || rate.ChangedInGraph(g) || !feeds[rate.NodeValue(g).Id()] {
				panic(fmt.Errorf("estune: the optimizer %T must take its rate for %s from optimizer.LearningRateVar, and not set it", r.optimizer, v.Path()))
			}
		}
		panic(built)
	})
	defer exec.Finalize()
	if _, err := exec.Compile(); !errors.Is(err, built) {
		panic(err)
	}
	if r.described == nil {
		r.described = map[*weightSet]bool{}
	}
	r.described[set] = true
}

// ownRate is the rate that the optimizer would use by itself, after any schedule inside the model.
func (r *updateRule) ownRate(scope *model.Scope, loss *graph.Node) *graph.Node {
	rate := scope.Store().GetVariable(ratePath).NodeValue(loss)
	if r.decays {
		step := graph.OnePlus(optimizer.GetGlobalStepVar(scope).NodeValue(loss))
		rate = graph.Div(rate, graph.Sqrt(graph.ConvertDType(step, rate.DType())))
	}
	return rate
}

// secondMoment is Adam's own variable for a weight, which is created here if Adam has not yet run.
func (a *adamSettings) secondMoment(store *model.Store, v *model.Variable, dtype dtypes.DType) *model.Variable {
	name := path.Join("/", a.scope, v.Path()) + "_2nd_moment"
	return store.VariableWithShape(name, shapes.Make(dtype, v.Shape().Dimensions...), graph.Zeros).SetTrainable(false)
}

func (a *adamSettings) steps(store *model.Store, dtype dtypes.DType) *model.Variable {
	return store.VariableWithShape(path.Join("/", a.scope, "step"), shapes.Make(dtype), graph.Zeros).SetTrainable(false)
}

// preconditioner is the P that Adam will divide by once the gradient has entered it: √v̂ + ε.
func (a *adamSettings) preconditioner(store *model.Store, v *model.Variable, gradient *graph.Node, dtype dtypes.DType) *graph.Node {
	moment := graph.MulScalar(widen(a.secondMoment(store, v, dtype).NodeValue(gradient), gradient), a.beta2)
	if a.adamax {
		return graph.AddScalar(graph.Max(moment, graph.Abs(gradient)), a.epsilon)
	}
	step := graph.OnePlus(widen(a.steps(store, dtype).NodeValue(gradient), gradient))
	debias := graph.Reciprocal(graph.OneMinus(graph.Pow(graph.Scalar(step.Graph(), step.DType(), a.beta2), step)))
	moment = graph.Add(moment, graph.MulScalar(graph.Square(gradient), 1-a.beta2))
	return graph.AddScalar(graph.Sqrt(graph.Mul(moment, debias)), a.epsilon)
}

func widen(x, like *graph.Node) *graph.Node { return graph.ConvertDType(x, like.DType()) }
