package gomlx_test

import (
	"math"
	"slices"
	"testing"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// written is an optimizer as a user would write it: it has only UpdateGraph, and keeps its state beside the weights.
type written struct {
	rate      float64
	direction func(v *model.Variable, gradient *graph.Node) *graph.Node
}

func (written) Clear(*model.Scope) error { return nil }

func (w written) UpdateGraph(scope *model.Scope, g *graph.Graph, loss *graph.Node) {
	gradients, trained := scope.BuildTrainableVariablesGradientsGraph(loss), trainedBy(scope, g)
	rate := optimizer.LearningRateVar(scope, loss.DType(), w.rate).NodeValue(g)
	optimizer.IncrementGlobalStep(g, loss.DType())
	for i, v := range trained {
		v.SetNodeValue(graph.Sub(v.NodeValue(g), graph.Mul(w.direction(v, gradients[i]), graph.ConvertDType(rate, v.DType()))))
	}
}

func trainedBy(scope *model.Scope, g *graph.Graph) []*model.Variable {
	return slices.DeleteFunc(slices.Collect(scope.IterVariables()), func(v *model.Variable) bool { return !v.Trainable || !v.InUseByGraph(g) })
}

// advance sets a weight's state s to keep·s + x, and returns its old and new values.
func advance(v *model.Variable, initial, keep float64, x *graph.Node) (old, next *graph.Node) {
	state := model.GetStore(x.Graph()).VariableWithShape(v.Path()+"_state", v.Shape(), func(g *graph.Graph, shape shapes.Shape) *graph.Node {
		return graph.AddScalar(graph.Zeros(g, shape), initial)
	}).SetTrainable(false)
	old = state.NodeValue(x)
	state.SetNodeValue(graph.Add(graph.MulScalar(old, keep), x))
	return old, state.NodeValue(x)
}

func lion(v *model.Variable, gradient *graph.Node) *graph.Node {
	mean, _ := advance(v, 0, 0.99, graph.MulScalar(gradient, 0.01))
	return graph.Sign(graph.Add(graph.MulScalar(mean, 0.9), graph.MulScalar(gradient, 0.1)))
}

func adagrad(v *model.Variable, gradient *graph.Node) *graph.Node {
	_, sum := advance(v, 0.1, 1, graph.Square(gradient))
	return graph.Div(gradient, graph.Sqrt(sum))
}

// muon orthogonalises Nesterov's momentum by Newton and Schulz's iteration. A vector is a matrix of one column.
func muon(v *model.Variable, gradient *graph.Node) *graph.Node {
	_, sum := advance(v, 0, 0.95, gradient)
	x := graph.Reshape(graph.Add(gradient, graph.MulScalar(sum, 0.95)), v.Shape().Dim(0), -1)
	x = graph.Div(x, graph.AddScalar(graph.L2Norm(x), 1e-7))
	for range 5 {
		a := graph.Einsum("ki,kj->ij", x, x)
		x = graph.Add(graph.MulScalar(x, 3.4445), graph.MatMul(x, graph.Add(graph.MulScalar(a, -4.775), graph.MulScalar(graph.MatMul(a, a), 2.0315))))
	}
	return graph.ReshapeWithShape(x, v.Shape())
}

// pair gives the square matrices to one optimizer, and the rest to another.
type pair struct {
	written
	rest optimizer.Interface
}

func (p pair) UpdateGraph(scope *model.Scope, g *graph.Graph, loss *graph.Node) {
	gradients, trained := scope.BuildTrainableVariablesGradientsGraph(loss), trainedBy(scope, g)
	rate := optimizer.LearningRateVar(scope, loss.DType(), p.rate).NodeValue(g)
	var others []*graph.Node
	for i, v := range trained {
		if v.Shape().Rank() != 2 || v.Shape().Dim(0) != v.Shape().Dim(1) {
			others = append(others, gradients[i])
			continue
		}
		v.SetNodeValue(graph.Sub(v.NodeValue(g), graph.Mul(p.direction(v, gradients[i]), rate)))
		v.SetTrainable(false)
		defer v.SetTrainable(true)
	}
	p.rest.(train.OptimizeWithGradients).UpdateGraphWithGradients(scope, others, loss.DType())
}

func deep(scope *model.Scope, x *graph.Node) *graph.Node {
	for _, name := range []string{"first", "second"} {
		x = activation.Relu(layers.NewDense(scope.In("%s", name), x, 12).WithBias(true).Done())
	}
	return layers.NewDense(scope.In("out"), x, 1).WithBias(true).Done()
}

// curved has a target that no linear model fits.
var curved = stream{alter: func(_ int, r rows) {
	for i, x := range r.x {
		r.y[i] = r.y[i]/4 + math.Abs(x[1]) + math.Sin(2*x[0])
	}
}}

func heldOutLoss(t *testing.T, trainer *train.Trainer) float64 {
	t.Helper()
	results, err := trainer.Eval(stream{from: 1e6, end: 1e6 + 1, size: func(int) int { return 1000 }, alter: curved.alter})
	check(t, err)
	return results[0].Value().(float64)
}

func TestEveryOptimizerInEveryMode(t *testing.T) {
	if testing.Short() {
		t.Skip("this makes 40 runs")
	}
	const steps = 500
	adam := func(config func() *optimizer.AdamConfig) func(float64) optimizer.Interface {
		return func(rate float64) optimizer.Interface { return config().LearningRate(rate).Done() }
	}
	adamW := adam(func() *optimizer.AdamConfig { return optimizer.Adam().WeightDecay(0.01) })
	// Each rate is the best constant one, to a factor of three.
	for name, c := range map[string]struct {
		rate float64
		with func(rate float64) optimizer.Interface
	}{
		"sgd":        {0.03, func(rate float64) optimizer.Interface { return sgd().WithDecay(false).WithLearningRate(rate) }},
		"momentum":   {0.01, func(rate float64) optimizer.Interface { return estune.Momentum{LearningRate: rate, Beta: 0.9} }},
		"adam":       {0.01, adam(optimizer.Adam)},
		"adamw":      {0.01, adamW},
		"adamax":     {0.03, adam(func() *optimizer.AdamConfig { return optimizer.Adam().Adamax() })},
		"rmsprop":    {0.01, adam(optimizer.RMSProp)},
		"lion":       {0.003, func(rate float64) optimizer.Interface { return written{rate, lion} }},
		"adagrad":    {0.1, func(rate float64) optimizer.Interface { return written{rate, adagrad} }},
		"muon":       {0.03, func(rate float64) optimizer.Interface { return written{rate, muon} }},
		"muon+adamw": {0.01, func(rate float64) optimizer.Interface { return pair{written{rate, muon}, adamW(rate)} }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			plain := train.NewTrainer(backend, newStore(), deep, loss.MeanSquaredError, c.with(c.rate), nil, nil)
			_, err := train.NewLoop(plain).RunSteps(curved, steps)
			check(t, err)
			byHand := heldOutLoss(t, plain)
			// A network that has not survived ends at the target's variance, which is 3.4.
			for mode, most := range map[recipe.Mode]float64{recipe.Monitor: byHand, recipe.Auto: 1.5 * byHand, recipe.Guard: 3.4 / 10} {
				rate := c.rate
				if mode != recipe.Monitor {
					rate *= 1000
				}
				trainer := newTrainer(deep, c.with(rate), estune.Options{Recipe: recipe.Options{Mode: mode}})
				trainer.Chain().Warnings = nil
				run(t, trainer, curved, steps)
				check(t, trainer.Chain().Err())
				got, limit := heldOutLoss(t, trainer.Trainer), trainer.Chain().Last().Signals.Number(signals.StepCap)
				t.Logf("%s: the loss is %.3g against %.3g, and the cap %.3g", mode, got, byHand, limit.Or(0))
				if !(got <= most) || !(limit.Or(0) > 0) {
					t.Errorf("%s mode falls short", mode)
				}
				if mode == recipe.Monitor {
					wantSameVariables(t, trainer.Store(), plain.Store(), "/metrics")
				}
			}
		})
	}
}

func TestTheSampleHoldsTheWeightsAndTheMeanGradient(t *testing.T) {
	// Only a true sample shows plain SGD to have a gain of one.
	wide := func(scope *model.Scope, x *graph.Node) *graph.Node {
		hidden := graph.Tanh(layers.NewDense(scope.In("hidden"), x, 400).WithBias(true).Done())
		y := layers.NewDense(scope.In("out"), hidden, 1).WithBias(false).Done()
		return graph.Add(y, scope.VariableWithValue("a", 0.5).NodeValue(x))
	}
	for _, parts := range []int{1, 3} {
		options, seen := recorded(t, fixedStep(0.001), asking(chain.MeasureMetric))
		trainer := newTrainer(wide, unknown(sgd().WithDecay(false)), options)
		check(t, trainer.AccumulateGradients(parts))
		run(t, trainer, stream{size: func(i int) int { return 4 + i%3 }}, 30*parts)
		o := seen.seen[29]
		near(t, "the response", o.Optimizer.SteadyGain*o.SecondMoment().Or(0), o.GradNormSq, 0.01)
		near(t, "the alternating gain", o.Optimizer.AlternatingGain, o.Optimizer.Gain(), 0.01)
	}
}
