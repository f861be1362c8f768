package gomlx_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/dtypes/bfloat16"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/ml/train/optimizer/cosineschedule"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

const allSums = chain.MeasureProbe | chain.MeasureDistance | chain.MeasureWeights | chain.MeasureMetric

var truth = []float64{1, -2, 3}

func wantTruth(t *testing.T, weights []float64) {
	t.Helper()
	if miss := combine(weights, -1, truth); !(inner(miss, miss) < 0.05) {
		t.Errorf("the weights miss the truth by %v", miss)
	}
}

func TestDefaultChainTrainsWithoutARate(t *testing.T) {
	for name, opt := range optimizers() {
		t.Run(name, func(t *testing.T) {
			trainer := newTrainer(linear, opt(), estune.Options{})
			run(t, trainer, stream{}, 500)
			wantTruth(t, weightsOf(trainer.Store()))
		})
	}
}

func TestMonitorModeChangesNoBit(t *testing.T) {
	for name, opt := range optimizers() {
		for _, accumulate := range []int{1, 3} {
			if _, ok := opt().(gradientOptimizer); !ok && accumulate > 1 {
				continue // Plain gomlx cannot do this.
			}
			t.Run(name, func(t *testing.T) {
				plain := train.NewTrainer(backend, newStore(), network, loss.MeanSquaredError, opt(), nil, nil)
				seen := &record{}
				watched := newTrainer(network, opt(), estune.Options{Recipe: recipe.Options{
					Mode: recipe.Monitor, Extra: []chain.Plugin{asking(allSums | chain.MeasureNoise), seen},
				}})
				if accumulate > 1 {
					check(t, plain.AccumulateGradients(accumulate))
					check(t, watched.AccumulateGradients(accumulate))
				}
				_, err := train.NewLoop(plain).RunSteps(stream{}, 30)
				check(t, err)
				run(t, watched, stream{}, 30)
				tolerance := 0.0
				if accumulate > 1 && backend.String() != "go" {
					tolerance = 1e-12 // XLA fuses gomlx's own accumulation into the backward pass, which rounds otherwise.
				}
				wantNearVariables(t, watched.Store(), plain.Store(), tolerance, "/acc_grads", "/metrics")
				if seen.seen[5].Probe.StepNormSq == 0 {
					t.Error("no probe was taken")
				}
			})
		}
	}
}

func TestMomentumWorksInAPlainTrainer(t *testing.T) {
	trainer := train.NewTrainer(backend, newStore(), linear, loss.MeanSquaredError, estune.Momentum{LearningRate: 0.02, Beta: 0.5, WeightDecay: 0.1}, nil, nil)
	_, err := train.NewLoop(trainer).RunSteps(stream{}, 3)
	check(t, err)
	x, m := start(), make([]float64, features)
	for i := range 3 {
		m = combine(combine(draw(uint64(i), 16).gradient(x), 0.1, x), 0.5, m)
		x = combine(x, -0.02, m)
	}
	wantWeights(t, trainer.Store(), x)
}

func TestBudgetFollowsTheLoop(t *testing.T) {
	options, seen := recorded(t, fixedStep(0.01), growing(0, 32))
	trainer := newTrainer(linear, sgd(), options)
	run(t, trainer, stream{}, 5)
	run(t, trainer, stream{}, 2)
	run(t, trainer, stream{}, 2)
	var budgets []int64
	for _, o := range seen.seen {
		budgets = append(budgets, o.Budget)
	}
	if !slices.Equal(budgets, []int64{80, 80, 80, 0, 0}) || seen.count("budget_unknown") != 1 {
		t.Errorf("the budgets are %v, and the events %v", budgets, seen.events)
	}
}

func TestAPluginCanEndTheLoop(t *testing.T) {
	stopping := plugin{chain.Spec{Name: "stopping", Role: chain.Monitor}, func(in *chain.Input, out *chain.Output) { out.Stop = in.Step == 2 }}
	for _, epochs := range []bool{false, true} {
		options, seen := recorded(t, fixedStep(0.01), stopping)
		trainer := newTrainer(linear, sgd(), options)
		loop := trainer.NewLoop().RunSteps
		if epochs {
			loop = trainer.NewLoop().RunEpochs
		}
		_, err := loop(trainer.Dataset(stream{end: 10}), 10)
		check(t, err)
		if len(seen.seen) != 3 {
			t.Errorf("%d steps were made", len(seen.seen))
		}
	}
}

// noisy has batches well under the problem's noise scale, so that growth pays.
var noisy = stream{size: func(int) int { return 2 }}

func TestABatchThatDoesNotFitIsNotTriedAgain(t *testing.T) {
	seen := &record{}
	trainer := newTrainer(linear, sgd(), estune.Options{MaxBatch: 5, Recipe: recipe.Options{Extra: []chain.Plugin{seen}}})
	run(t, trainer, noisy, 2000)
	var refused, largest int
	for _, o := range seen.seen {
		if largest = max(largest, o.BatchSize); o.RefusedBatch > 0 {
			refused++
		}
	}
	if refused != 1 || largest != 4 || trainer.Decision().BatchSize != 4 {
		t.Errorf("%d batches were refused, the largest was %d, and the last decision is %+v", refused, largest, trainer.Decision())
	}
	wantTruth(t, weightsOf(trainer.Store()))
}

func TestTheOrderOfPluginsChangesNothing(t *testing.T) {
	finish := func(reorder func([]chain.Plugin)) *estune.Trainer {
		plugins, err := recipe.Plugins(recipe.Options{})
		check(t, err)
		reorder(plugins)
		options, _ := recorded(t, plugins...)
		trainer := newTrainer(linear, sgd(), options)
		run(t, trainer, noisy, 2000)
		return trainer
	}
	listed, reversed := finish(func([]chain.Plugin) {}), finish(slices.Reverse)
	wantSameVariables(t, reversed.Store(), listed.Store(), "/metrics")
	if listed.Chain().Steps() == 2000 {
		t.Error("the batch never grew")
	}
}

func TestNegativeCurvatureAndANegativeLossKeepTheStepSensible(t *testing.T) {
	// This loss is concave far from its minimum, and below zero everywhere.
	concave := func(labels, predictions []*graph.Node) *graph.Node {
		return graph.AddScalar(graph.Log1p(graph.Square(graph.Sub(labels[0], predictions[0]))), -20)
	}
	seen := &record{}
	trainer := estune.NewTrainer(backend, newStore(), linear, concave, sgd(), nil, nil, estune.Options{Recipe: recipe.Options{Extra: []chain.Plugin{seen}}})
	run(t, trainer, stream{}, 800)
	if !slices.ContainsFunc(seen.seen, func(o chain.Observation) bool { return o.Probe.Curvature < 0 }) {
		t.Error("no probe met negative curvature")
	}
	if i := slices.IndexFunc(seen.decisions[:len(seen.decisions)-1], func(d chain.Decision) bool { return !(d.StepSize > 0) }); i >= 0 {
		t.Errorf("decision %d is %+v", i, seen.decisions[i])
	}
	wantTruth(t, weightsOf(trainer.Store()))
}

func TestScalingTheLossChangesOnlyUnits(t *testing.T) {
	finish := func(scale float64) *estune.Trainer {
		scaled := func(labels, predictions []*graph.Node) *graph.Node {
			return graph.MulScalar(loss.MeanSquaredError(labels, predictions), scale)
		}
		trainer := estune.NewTrainer(backend, newStore(), linear, scaled, sgd(), nil, nil, estune.Options{})
		run(t, trainer, stream{}, 200)
		return trainer
	}
	plain, scaled := finish(1), finish(1000)
	near(t, "the step", scaled.Decision().StepSize*1000, plain.Decision().StepSize, 1e-6)
	for i, w := range weightsOf(scaled.Store()) {
		near(t, "a weight", w, weightsOf(plain.Store())[i], 1e-6)
	}
}

func TestAScheduleFromZeroLeavesTheStateFinite(t *testing.T) {
	warming := func(scope *model.Scope, x *graph.Node) *graph.Node {
		cosineschedule.New(scope, x.Graph(), dtypes.Float64).LearningRate(0.1).WarmUpSteps(20).NumCycles(1).Done()
		return linear(scope, x)
	}
	trainer := newTrainer(warming, optimizer.Adam().Done(), estune.Options{Recipe: recipe.Options{Mode: recipe.Guard}})
	run(t, trainer, stream{}, 400)
	_, err := trainer.Save()
	check(t, errors.Join(err, trainer.Chain().Err()))
	wantTruth(t, weightsOf(trainer.Store()))
}

func TestAZeroGradientUnderNoiseKeepsTheBatchBounded(t *testing.T) {
	seen := &record{}
	trainer := newTrainer(linear, sgd(), estune.Options{Recipe: recipe.Options{Extra: []chain.Plugin{seen}}})
	run(t, trainer, stream{alter: func(_ int, r rows) {
		for i, x := range r.x {
			r.y[i] += inner(x, start()) - inner(x, truth)
		}
	}}, 1500)
	check(t, trainer.Chain().Err())
	largest := slices.MaxFunc(seen.seen, func(a, b chain.Observation) int { return a.BatchSize - b.BatchSize }).BatchSize
	if miss := combine(weightsOf(trainer.Store()), -1, start()); largest > 1500*16/8 || inner(miss, miss) > 0.01 {
		t.Errorf("the batch reached %d, and the weights moved by %v", largest, miss)
	}
}

func TestBFloat16WeightsRecoverFromATinyStart(t *testing.T) {
	half := func(scope *model.Scope, x *graph.Node) *graph.Node {
		w := scope.VariableWithValue("w", slices.Repeat([]bfloat16.BFloat16{bfloat16.FromFloat32(1e-8)}, features)).NodeValue(x)
		return graph.ConvertDType(graph.MatMul(graph.ConvertDType(x, dtypes.BFloat16), graph.Reshape(w, features, 1)), dtypes.Float32)
	}
	lossIn := func(dtype dtypes.DType) train.LossFn {
		return func(labels, predictions []*graph.Node) *graph.Node {
			return graph.Square(graph.Sub(graph.ConvertDType(labels[0], dtype), graph.ConvertDType(predictions[0], dtype)))
		}
	}
	for _, dtype := range []dtypes.DType{dtypes.Float32, dtypes.BFloat16} {
		for _, opt := range []optimizer.Interface{sgd(), optimizer.Adam().DType(dtypes.Float32).Done()} {
			trainer := estune.NewTrainer(backend, newStore(), half, lossIn(dtype), opt, nil, nil, estune.Options{})
			run(t, trainer, stream{}, 500)
			var weights []float64
			for _, w := range trainer.Store().GetVariable("/w").MustValue().Value().([]bfloat16.BFloat16) {
				weights = append(weights, w.Float64())
			}
			wantTruth(t, weights)
		}
	}
}
