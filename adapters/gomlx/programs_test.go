package gomlx_test

import (
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// polyak reads the loss and the global step, and changes only UpdateGraph of the optimizer that it embeds.
type polyak struct{ *optimizer.SGDConfig }

func (p polyak) UpdateGraph(scope *model.Scope, _ *graph.Graph, loss *graph.Node) {
	gradients := scope.BuildTrainableVariablesGradientsGraph(loss)
	for i, g := range gradients {
		gradients[i] = graph.Mul(g, graph.ConvertDType(graph.Div(loss, graph.OnePlus(loss)), g.DType()))
	}
	p.UpdateGraphWithGradients(scope, gradients, loss.DType())
}

// mixed has float32 and float64 weights, a scalar one, a second loss, and a running average of a weight.
func mixed(scope *model.Scope, x *graph.Node) *graph.Node {
	hidden := graph.Tanh(layers.NewDense(scope.In("hidden"), graph.ConvertDType(x, dtypes.Float32), 8).WithBias(true).Done())
	y := layers.NewDense(scope.In("out"), graph.ConvertDType(hidden, dtypes.Float64), 1).WithBias(true).Done()
	gain := scope.VariableWithValue("gain", 1.0)
	train.AddRegularizationLoss(graph.MulScalar(graph.ReduceAllMean(graph.Square(y)), 0.01))
	train.AddPerStepUpdateGraphFn(scope, x.Graph(), func(scope *model.Scope, g *graph.Graph) {
		mean := scope.VariableWithValue("mean_gain", 1.0).SetTrainable(false)
		mean.SetNodeValue(graph.DivScalar(graph.Add(mean.NodeValue(g), gain.NodeValue(g)), 2))
	})
	return graph.Mul(y, gain.NodeValue(x))
}

func freeze(trainer *train.Trainer, scope string, frozen bool) {
	for _, name := range []string{"weights", "biases"} {
		trainer.Store().GetVariable(scope + "/dense/" + name).SetTrainable(!frozen)
	}
	trainer.ResetComputationGraphs()
}

func TestFreezingAndOddOptimizersActAsInGomlx(t *testing.T) {
	all := optimizers()
	all["polyak"] = func() optimizer.Interface { return polyak{sgd().WithLearningRate(0.05)} }
	for name, opt := range all {
		t.Run(name, func(t *testing.T) {
			plain := train.NewTrainer(backend, newStore(), mixed, loss.MeanSquaredError, opt(), nil, nil)
			watched := newTrainer(mixed, opt(), estune.Options{Budget: 1000, Recipe: recipe.Options{Mode: recipe.Monitor, Extra: []chain.Plugin{asking(allSums)}}})
			for trainer, steps := range map[*train.Trainer]stepper{plain: plain, watched.Trainer: watched} {
				for i := range uint64(15) {
					if i == 5 || i == 10 {
						freeze(trainer, "/hidden", i == 5)
					}
					_, err := steps.TrainStep(draw(i, 16).batch())
					check(t, err)
				}
			}
			wantSameVariables(t, watched.Store(), plain.Store(), "/metrics")
		})
	}
}

func TestRecoveryCoversWhatWasUnfrozenAfterTheCopy(t *testing.T) {
	keepAndGoBack := plugin{chain.Spec{Name: "supervising", Role: chain.Supervisor}, func(in *chain.Input, out *chain.Output) {
		out.Keep, out.GoBack = in.Step == 0, in.Step == 6
	}}
	frozen := true
	options, _ := recorded(t, fixedStep(0.05), keepAndGoBack)
	trainer := newTrainer(func(scope *model.Scope, x *graph.Node) *graph.Node {
		y := mixed(scope, x)
		scope.Store().GetVariable("/hidden/dense/weights").SetTrainable(!frozen)
		return y
	}, written{0.1, adagrad}, options)
	var first *tensors.Tensor
	for i := range uint64(7) {
		if i == 3 {
			frozen, first = false, cloned(t, trainer.Store()).GetVariable("/hidden/dense/weights").MustValue()
			trainer.ResetComputationGraphs()
		}
		step(t, trainer, draw(i, 16))
	}
	value := func(path string) *tensors.Tensor { return trainer.Store().GetVariable(path).MustValue() }
	if !trainer.Decision().GoBack || !value("/hidden/dense/weights").Equal(first) {
		t.Errorf("the unfrozen weights have not gone back after %+v", trainer.Decision())
	}
	near(t, "their state, which does not start at zero", float64(value("/hidden/dense/weights_state").Value().([][]float32)[0][0]), 0.1, 1e-6)
	near(t, "the hook's average", value("/mean_gain").Value().(float64), 1, 0)
}

func TestAMeasuredOptimizerLearnsTasksInTurn(t *testing.T) {
	tasks := func(scope *model.Scope, spec any, x *graph.Node) *graph.Node {
		if spec == 1 {
			return graph.Add(linear(scope.In("own"), x), scope.VariableWithValue("offset", 0.0).NodeValue(x))
		}
		return linear(scope, x)
	}
	trainer := estune.NewTrainer(backend, newStore(), tasks, loss.MeanSquaredError, written{1, adagrad}, nil, nil, estune.Options{Budget: 600 * 16})
	for i := range 600 {
		batch := draw(uint64(i), 16).batch()
		batch.Spec = i % 2
		_, err := trainer.TrainStep(batch)
		check(t, err)
	}
	wantTruth(t, weightsOf(trainer.Store()))
	wantTruth(t, trainer.Store().GetVariable("/own/w").MustValue().Value().([]float64))
}

func TestAResumedUpdateMayBeFlushedAtOnce(t *testing.T) {
	for name, opt := range optimizers() {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			stopped, saver := checkpointed(t, dir, opt(), growingOptions())
			run(t, stopped, stream{}, 9)
			check(t, saver.Save())
			resumed, _ := checkpointed(t, dir, opt(), growingOptions())
			check(t, stopped.Flush())
			check(t, resumed.Flush())
			if !resumed.Decided() {
				t.Fatalf("the decision is %+v", resumed.Decision())
			}
			wantNearVariables(t, resumed.Store(), stopped.Store(), 1e-12, "/metrics")
		})
	}
}
