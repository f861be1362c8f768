package bench

import (
	"math"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
)

// The optimizers, with PyTorch's usual settings.
const (
	sgd      = "sgd"
	momentum = "momentum"
	adamW    = "adamw"
	rmsProp  = "rmsprop"
	lion     = "lion"
	// muon is for the matrices, with Adam for the rest.
	muon = "muon"

	adamEpsilon = 1e-8
)

// OtherOptimizers lists those that estune knows nothing of, and has to measure.
func OtherOptimizers() []string { return []string{rmsProp, lion, muon} }

func isOther(name string) bool { return slices.Contains(OtherOptimizers(), name) }

type anyOptimizer interface {
	optimizer.Interface
	train.OptimizeWithGradients
}

func newOptimizer(name string) anyOptimizer {
	switch name {
	case sgd:
		return optimizer.StochasticGradientDescent().WithDecay(false)
	case momentum:
		return estune.Momentum{Beta: 0.9}
	case adamW:
		return optimizer.Adam().Epsilon(adamEpsilon).WeightDecay(0.01).Done().(anyOptimizer)
	}
	return map[string]direction{rmsProp: rmsPropDirection, lion: lionDirection, muon: muonDirection}[name]
}

// undescribed hides an optimizer's type, so that estune measures it.
type undescribed struct{ anyOptimizer }

// direction is an optimizer as a user would write it: it gives the update of one variable, for a rate of 1.
type direction func(g *graph.Node, mean runningMean) *graph.Node

// runningMean moves the variable's named average toward x, and returns it before and after.
type runningMean func(name string, decay float64, x *graph.Node) (before, after *graph.Node)

const directionScope = "/optimizer"

func (d direction) UpdateGraph(scope *model.Scope, _ *graph.Graph, loss *graph.Node) {
	d.UpdateGraphWithGradients(scope, scope.BuildTrainableVariablesGradientsGraph(loss), loss.DType())
}

func (d direction) UpdateGraphWithGradients(scope *model.Scope, gradients []*graph.Node, dtype dtypes.DType) {
	g := gradients[0].Graph()
	rate := optimizer.LearningRateVar(scope, dtype, 0.001).NodeValue(g)
	var trained []*model.Variable
	for v := range scope.IterVariables() {
		if v.Trainable && v.InUseByGraph(g) {
			trained = append(trained, v)
		}
	}
	for i, v := range trained {
		update := d(gradients[i], func(name string, decay float64, x *graph.Node) (before, after *graph.Node) {
			mean := scope.Store().VariableWithShape(directionScope+v.Path()+"/"+name, x.Shape(), graph.Zeros).SetTrainable(false)
			before = mean.NodeValue(g)
			mean.SetNodeValue(mix(before, decay, x))
			return before, mean.NodeValue(g)
		})
		v.SetNodeValue(graph.Sub(v.NodeValue(g), graph.Mul(update, rate)))
	}
	optimizer.IncrementGlobalStep(g, dtype)
}

func (direction) Clear(scope *model.Scope) error {
	return scope.Store().DeleteVariablesInScope(directionScope)
}

func mix(old *graph.Node, decay float64, x *graph.Node) *graph.Node {
	return graph.Add(graph.MulScalar(old, decay), graph.MulScalar(x, 1-decay))
}

func overRoot(x, square *graph.Node) *graph.Node {
	return graph.Div(x, graph.AddScalar(graph.Sqrt(square), adamEpsilon))
}

func rmsPropDirection(g *graph.Node, mean runningMean) *graph.Node {
	_, square := mean("square", 0.99, graph.Square(g))
	return overRoot(g, square)
}

// lionDirection is from Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
func lionDirection(g *graph.Node, mean runningMean) *graph.Node {
	before, _ := mean("first", 0.99, g)
	return graph.Sign(mix(before, 0.9, g))
}

// muonDirection orthogonalises Nesterov's momentum by five Newton–Schulz steps (Jordan et al., 2024), and scales it to
// the size of Adam's update.
func muonDirection(g *graph.Node, mean runningMean) *graph.Node {
	if g.Rank() < 2 {
		unbiased := func(name string, decay float64, x *graph.Node) *graph.Node {
			_, sum := mean(name, decay, x)
			_, weight := mean(name+"_weight", decay, graph.ScalarOne(x.Graph(), x.DType()))
			return graph.Div(sum, weight)
		}
		return overRoot(unbiased("first", 0.9, g), unbiased("square", 0.999, graph.Square(g)))
	}
	_, first := mean("first", 0.95, g)
	cols := g.Shape().Dim(-1)
	rows := g.Shape().Size() / cols
	x := graph.Reshape(mix(first, 0.95, g), rows, cols)
	x = overRoot(x, graph.ReduceAllSum(graph.Square(x)))
	for range 5 {
		gram, applied := "ij,kj->ik", "ik,kj->ij"
		if rows > cols {
			gram, applied = "ij,ik->jk", "jk,ik->ij"
		}
		a := graph.Einsum(gram, x, x)
		b := graph.Add(graph.MulScalar(a, -4.775), graph.MulScalar(graph.Dot(a, a).Product(), 2.0315))
		x = graph.Add(graph.MulScalar(x, 3.4445), graph.Einsum(applied, b, x))
	}
	return graph.MulScalar(graph.ReshapeWithShape(x, g.Shape()), 0.2*math.Sqrt(float64(max(rows, cols))))
}
