package gomlx

import (
	"fmt"
	"path"
	"reflect"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/support/exceptions"

	"github.com/estune/estune/pkg/chain"
)

// updateRule is what the adapter knows of the program's optimizer.
type updateRule struct {
	// optimizer steps by exactly the learning rate variable.
	optimizer    train.OptimizeWithGradients
	form         chain.Optimizer
	startingRate func(*model.Scope) float64
	// scope holds the optimizer's state, if it has any.
	scope string
	// decays says that the program's own rate falls as 1/√step.
	decays bool
	adam   *adamSettings
}

type adamSettings struct {
	scope          string
	dtype          dtypes.DType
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
		return &updateRule{optimizer: opt, form: form, scope: momentumScope, startingRate: opt.startingRate}, opt.validate()
	}
	unreadable := exceptions.Try(func() {
		switch reflect.TypeOf(opt) {
		case reflect.TypeOf(optimizer.StochasticGradientDescent()):
			rule = sgdRule(reflect.ValueOf(opt).Elem())
		case reflect.TypeOf(optimizer.Adam().Done()):
			rule = adamRule(opt.(train.OptimizeWithGradients), reflect.ValueOf(opt).Elem().FieldByName("config").Elem())
		}
	})
	switch {
	case unreadable != nil:
		return nil, fmt.Errorf("cannot read the settings of %T in this release of gomlx: %v", opt, unreadable)
	case rule == nil:
		return nil, fmt.Errorf("no safe step is known for the optimizer %T; use gomlx's SGD, Adam, AdamW, Adamax or RMSProp, or estune's Momentum", opt)
	}
	return rule, nil
}

func sgdRule(config reflect.Value) *updateRule {
	return &updateRule{
		optimizer:    optimizer.StochasticGradientDescent().WithDecay(false),
		startingRate: Momentum{LearningRate: config.FieldByName("initialLearningRate").Float()}.startingRate,
		decays:       config.FieldByName("useDecay").Bool(),
	}
}

func adamRule(opt train.OptimizeWithGradients, config reflect.Value) *updateRule {
	rate, beta1 := config.FieldByName("learningRate").Float(), config.FieldByName("beta1").Float()
	if config.FieldByName("rmsProp").Bool() {
		beta1 = 0
	}
	return &updateRule{
		optimizer: opt,
		scope:     path.Join("/", config.FieldByName("scopeName").String()),
		form:      chain.Optimizer{Momentum: beta1, Dampening: beta1, Preconditioned: true},
		startingRate: func(scope *model.Scope) float64 {
			if rate >= 0 {
				return rate
			}
			return model.GetParamOr(scope, optimizer.ParamLearningRate, optimizer.AdamDefaultLearningRate)
		},
		adam: &adamSettings{
			scope:   config.FieldByName("scopeName").String(),
			dtype:   dtypes.DType(config.FieldByName("dtype").Int()),
			beta2:   config.FieldByName("beta2").Float(),
			epsilon: config.FieldByName("epsilon").Float(),
			adamax:  config.FieldByName("adamax").Bool(),
		},
	}
}

// dtype is that of the optimizer's rate and moments.
func (r *updateRule) dtype(lossDType dtypes.DType) dtypes.DType {
	if r.adam != nil && r.adam.dtype != dtypes.InvalidDType {
		return r.adam.dtype
	}
	return lossDType
}

// rateVariable always holds the program's own rate: estune's is in it only inside the update's graph.
func (r *updateRule) rateVariable(scope *model.Scope, dtype dtypes.DType) *model.Variable {
	return optimizer.LearningRateVar(scope, dtype, r.startingRate(scope))
}

// ownRate is the rate that the optimizer would use by itself, after any schedule inside the model.
func (r *updateRule) ownRate(scope *model.Scope, loss *graph.Node) *graph.Node {
	rate := r.rateVariable(scope, r.dtype(loss.DType())).NodeValue(loss)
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
