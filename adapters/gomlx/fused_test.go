package gomlx_test

import (
	"fmt"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/profile"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// single is linear in single precision, for which the adapter's graphs are fused on a CPU.
func single(scope *model.Scope, x *graph.Node) *graph.Node {
	w := scope.VariableWithValue("w", []float32{0.5, 0.25, -1}).NodeValue(x)
	return graph.MatMul(graph.ConvertDType(x, dtypes.Float32), graph.Reshape(w, features, 1))
}

func singleLoss(labels, predictions []*graph.Node) *graph.Node {
	return loss.MeanSquaredError([]*graph.Node{graph.ConvertDType(labels[0], dtypes.Float32)}, predictions)
}

func fusedOptimizers() map[string]func() optimizer.Interface {
	return map[string]func() optimizer.Interface{
		"momentum": optimizers()["momentum"], "adamw": optimizers()["adamw"],
		"adamax": func() optimizer.Interface { return optimizer.Adam().Adamax().Done() },
	}
}

func TestFusedFormulasAreThoseOfDoublePrecision(t *testing.T) {
	for name, opt := range fusedOptimizers() {
		t.Run(name, func(t *testing.T) {
			plugins := []chain.Plugin{shrinking(0.05, 1e6), growing(3, 32), asking(allSums | chain.MeasureNoise)}
			options, want := recorded(t, plugins...)
			double := newTrainer(linear, opt(), options)
			options, got := recorded(t, plugins...)
			trainer := estune.NewTrainer(backend, newStore(), single, singleLoss, opt(), nil, nil, options)
			for i := range uint64(10) {
				step(t, double, draw(i, 16))
				step(t, trainer, draw(i, 16))
				w := trainer.Store().GetVariable("/w").MustValue()
				if i%3 == 0 {
					// A program's copy on the host must not go stale.
					w.MaterializeLocal()
				}
				for j, x := range tensors.MustCopyFlatData[float32](w) {
					near(t, "a weight", float64(x), weightsOf(double.Store())[j], 1e-4)
				}
			}
			numbers := func(o chain.Observation) []float64 {
				return []float64{
					o.Loss, o.GradNormSq, o.MetricGradNormSq.Or(0), o.DistanceSq.Or(0), o.WeightNormSq.Or(0), o.PartNormSq.Or(0),
					o.Probe.Curvature, o.Probe.StepNormSq, o.Probe.Cross.Or(0), o.Probe.DifferenceSq.Or(0),
				}
			}
			for i, o := range want.seen {
				for j, x := range numbers(got.seen[i]) {
					near(t, fmt.Sprint("step ", i, ", number ", j), x, numbers(o)[j], 1e-3)
				}
			}
		})
	}
}

func TestAFusedStepIsOneCall(t *testing.T) {
	if !device.CanFuse(backend, dtypes.Float32) {
		t.Skip("needs a CPU's vector instructions")
	}
	for _, rule := range []chain.Plugin{shrinking(0.05, 1e6), fixedStep(0.01)} {
		options, _ := recorded(t, rule, asking(chain.MeasureDistance|chain.MeasureWeights))
		trainer := estune.NewTrainer(backend, newStore(), single, singleLoss, optimizers()["adamw"](), nil, nil, options)
		step(t, trainer, draw(0, 16))
		profiler := profile.New(backend)
		check(t, profiler.RequireAnnotations(false).Start())
		step(t, trainer, draw(1, 16))
		report, err := profiler.Stop()
		check(t, err)
		// The go backend is handed the gradient's memory back by a second call.
		if want := map[bool]int{false: 1, true: 2}[device.IsGo(backend)]; int(report.NumExecutions()) != want {
			t.Errorf("a step under the %s plugin made %d calls, want %d", rule.Spec().Name, report.NumExecutions(), want)
		}
	}
}

func TestMonitorModeChangesNoBitInSinglePrecision(t *testing.T) {
	for name, opt := range fusedOptimizers() {
		t.Run(name, func(t *testing.T) {
			plain := train.NewTrainer(backend, newStore(), single, singleLoss, opt(), nil, nil)
			_, err := train.NewLoop(plain).RunSteps(stream{}, 100)
			check(t, err)
			options, _ := watchedIn(recipe.Monitor, 100)
			watched := estune.NewTrainer(backend, newStore(), single, singleLoss, opt(), nil, nil, options)
			run(t, watched, stream{}, 100)
			wantSameVariables(t, watched.Store(), plain.Store(), "/metrics")
		})
	}
}

func TestAGraphWithConstantWeightsSeesAFusedUpdate(t *testing.T) {
	options, _ := recorded(t, fixedStep(0.01))
	trainer := estune.NewTrainer(backend, newStore(), single, singleLoss, sgd(), nil, nil, options)
	for i := range uint64(2) {
		step(t, trainer, draw(i, 16))
		store := trainer.Store().WithVariableAsConst(true)
		w := store.GetVariable("/w")
		got, err := model.MustNewExec(backend, store, func(_ *model.Scope, g *graph.Graph) *graph.Node { return graph.Identity(w.NodeValue(g)) }).Call1()
		check(t, err)
		if store.WithVariableAsConst(false); !got.Equal(w.MustValue()) {
			t.Errorf("after step %d the constant is %v, want %v", i, got, w.MustValue())
		}
	}
}
