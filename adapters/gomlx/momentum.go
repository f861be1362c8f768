package gomlx

import (
	"fmt"
	"math"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/optimizer"
)

const momentumScope = "/MomentumOptimizer"

// Momentum is SGD with momentum and weight decay, by PyTorch's convention: with g′ = g + WeightDecay·x,
// m ← Beta·m + g′ and x ← x − rate·m. It is an ordinary gomlx optimizer, and works without the rest of estune.
type Momentum struct {
	// LearningRate is the starting rate. If it is 0, the store's learning_rate parameter is, or else 0.1.
	LearningRate float64
	// Beta is the momentum, usually 0.9. With 0 this is plain SGD with weight decay.
	Beta        float64
	WeightDecay float64
	// Nesterov steps along g′ + Beta·m.
	Nesterov bool
}

func (m Momentum) validate() error {
	if !(m.Beta >= 0 && m.Beta < 1) {
		return fmt.Errorf("the momentum is %g; it must be at least 0 and below 1", m.Beta)
	}
	if !(m.LearningRate >= 0 && m.WeightDecay >= 0) || math.IsInf(m.LearningRate+m.WeightDecay, 0) {
		return fmt.Errorf("the learning rate is %g and the weight decay %g; each must be finite and not negative", m.LearningRate, m.WeightDecay)
	}
	return nil
}

func (m Momentum) startingRate(scope *model.Scope) float64 {
	if m.LearningRate > 0 {
		return m.LearningRate
	}
	return model.GetParamOr(scope, optimizer.ParamLearningRate, optimizer.SGDDefaultLearningRate)
}

// UpdateGraph implements optimizer.Interface.
func (m Momentum) UpdateGraph(scope *model.Scope, _ *graph.Graph, loss *graph.Node) {
	m.UpdateGraphWithGradients(scope, scope.BuildTrainableVariablesGradientsGraph(loss), loss.DType())
}

// UpdateGraphWithGradients implements train.OptimizeWithGradients.
func (m Momentum) UpdateGraphWithGradients(scope *model.Scope, gradients []*graph.Node, lossDType dtypes.DType) {
	if err := m.validate(); err != nil {
		panic(err)
	}
	if len(gradients) == 0 {
		return
	}
	g := gradients[0].Graph()
	rate := optimizer.LearningRateVar(scope, lossDType, m.startingRate(scope)).NodeValue(g)
	optimizer.IncrementGlobalStep(g, lossDType)
	for i, v := range trainedBy(scope, g) {
		if !v.DType().IsFloat() {
			continue
		}
		optimizer.TraceNaNInGradients(scope, v, gradients[i])
		x := v.NodeValue(g)
		direction := m.direction(scope.Store(), v, optimizer.ClipNaNsInGradients(scope, gradients[i]))
		step := optimizer.ClipStepByValue(scope, graph.Mul(direction, graph.ConvertDType(rate, v.DType())))
		v.SetNodeValue(optimizer.ClipNaNsInUpdates(scope, x, graph.Sub(x, step)))
	}
}

func (m Momentum) direction(store *model.Store, v *model.Variable, gradient *graph.Node) *graph.Node {
	if m.WeightDecay > 0 {
		gradient = graph.Add(gradient, graph.MulScalar(v.NodeValue(gradient), m.WeightDecay))
	}
	if m.Beta == 0 {
		return gradient
	}
	buffer := store.VariableWithShape(momentumScope+v.Path(), v.Shape(), graph.Zeros).SetTrainable(false)
	velocity := graph.Add(graph.MulScalar(buffer.NodeValue(gradient), m.Beta), gradient)
	buffer.SetNodeValue(velocity)
	if m.Nesterov {
		return graph.Add(gradient, graph.MulScalar(velocity, m.Beta))
	}
	return velocity
}

// Clear implements optimizer.Interface.
func (Momentum) Clear(scope *model.Scope) error {
	return scope.Store().DeleteVariablesInScope(momentumScope)
}

// trainedBy lists the variables that gomlx's optimizers take gradients for, in their order.
func trainedBy(scope *model.Scope, g *graph.Graph) (trained []*model.Variable) {
	for v := range scope.IterVariables() {
		if v.Trainable && v.InUseByGraph(g) {
			trained = append(trained, v)
		}
	}
	return trained
}
