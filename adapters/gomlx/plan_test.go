package gomlx_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/gomlx/compute/profile"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/ml/train/optimizer/cosineschedule"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// unplanned is the number of steps before a first plan.
const unplanned = 50

func (r *record) lateSteps() (n int) {
	for _, o := range r.seen {
		if o.Late {
			n++
		}
	}
	return n
}

func watchedIn(mode recipe.Mode, steps int64) (estune.Options, *record) {
	seen := &record{}
	return estune.Options{Budget: steps * 16, FixedBatch: true, Recipe: recipe.Options{Mode: mode, Extra: []chain.Plugin{seen}}}, seen
}

// shrinking averages the weights, and shrinks the step of a large gradient.
func shrinking(size, above float64) chain.Plugin {
	return plugin{chain.Spec{Name: "shrinking", Role: chain.StepScheduler}, func(in *chain.Input, out *chain.Output) {
		out.StepSize = chain.Known(size * min(1, above/in.Observation.GradNormSq))
		out.Outlook.ShrinkAbove, out.Average = above, chain.Average{Push: -0.1, Fade: 0.3}
	}}
}

func TestAPlannedStepIsOneCallAndOneRead(t *testing.T) {
	options, seen := watchedIn(recipe.Auto, 500)
	trainer := newTrainer(network, optimizers()["momentum"](), options).FollowPlans()
	for i := range uint64(500) {
		profiler, reads := profile.New(backend), device.Reads.Load()
		check(t, profiler.RequireAnnotations(false).Start())
		step(t, trainer, draw(i, 16))
		report, err := profiler.Stop()
		check(t, err)
		if last := trainer.Chain().Last(); !trainer.Decided() || last.Step != int64(i) || last.Decision != trainer.Decision() {
			t.Fatalf("step %d ends with the decision of step %d", i, last.Step)
		}
		if reads = device.Reads.Load() - reads; seen.seen[i].Late && (report.NumExecutions() != 1 || reads != 1) {
			t.Fatalf("step %d made %d calls and %d reads", i, report.NumExecutions(), reads)
		}
	}
	if seen.lateSteps() < 330 {
		t.Errorf("only %d of 500 steps were planned", seen.lateSteps())
	}
}

func TestAPlannedUpdateIsTheOneThatIsReported(t *testing.T) {
	const size, above = 0.02, 1000
	options, seen := recorded(t, shrinking(size, above))
	trainer := newTrainer(linear, sgd().WithDecay(false), options).FollowPlans()
	want, lead, shrunk := start(), make([]float64, features), 0
	for i := range uint64(unplanned + 20) {
		r := draw(i, 16)
		if i%7 == 6 {
			r.y[0] = 1000
		}
		step(t, trainer, r)
		g := r.gradient(want)
		rate := size * min(1, above/inner(g, g))
		if seen.seen[i].Late && rate < size {
			shrunk++
		}
		near(t, "the step size", trainer.Decision().StepSize, rate, 1e-10)
		near(t, "the rate variable", device.Scalar(rateVariable(trainer).MustValue()), rate, 1e-10)
		want, lead = combine(combine(want, -0.1, lead), -rate, g), combine(make([]float64, features), 0.7, combine(lead, -rate, g))
		wantWeights(t, trainer.Store(), want)
	}
	if shrunk < 2 || seen.lateSteps() != 20 {
		t.Errorf("%d steps were planned, and %d of them shrunk", seen.lateSteps(), shrunk)
	}
}

func TestAPlannedStepThatIsSkippedChangesNothing(t *testing.T) {
	screen := plugin{chain.Spec{Name: "screen", Role: chain.Screen}, func(in *chain.Input, out *chain.Output) {
		out.Skip, out.Outlook.MaxLoss = in.Observation.Loss > 1e4, chain.Known(1e4)
	}}
	for name, opt := range optimizers() {
		t.Run(name, func(t *testing.T) {
			options, seen := recorded(t, screen, shrinking(0.01, 30))
			trainer := newTrainer(mixed, opt(), options).FollowPlans()
			for _, label := range []float64{math.NaN(), math.Inf(1), 1e5} {
				run(t, trainer, stream{}, unplanned+2)
				before, r := cloned(t, trainer.Store()), draw(0, 16)
				r.y[3] = label
				step(t, trainer, r)
				if !trainer.Decision().Skip || !seen.seen[len(seen.seen)-1].Late {
					t.Errorf("the label %g led to %+v", label, trainer.Decision())
				}
				wantSameVariables(t, trainer.Store(), before, "/metrics", "/global_step", "/estune/own_rate")
			}
		})
	}
}

func TestAShortBatchFollowsNoPlan(t *testing.T) {
	options, seen := recorded(t, shrinking(0.02, 1e6))
	trainer := newTrainer(linear, sgd(), options).FollowPlans()
	run(t, trainer, stream{}, unplanned+1)
	if step(t, trainer, draw(0, 3)); !seen.seen[unplanned].Late || seen.seen[unplanned+1].Late {
		t.Errorf("the full batch is %+v, and the short one %+v", seen.seen[unplanned], seen.seen[unplanned+1])
	}
}

func TestAChainThatOnlyWatchesFollowsNoPlan(t *testing.T) {
	options, seen := watchedIn(recipe.Monitor, 100)
	if run(t, newTrainer(linear, sgd().WithLearningRate(0.05), options).FollowPlans(), stream{}, 100); seen.lateSteps() > 0 {
		t.Errorf("%d steps were planned", seen.lateSteps())
	}
}

func TestPlannedStepsAtTheOwnRateAreThoseOfGomlx(t *testing.T) {
	loose := plugin{chain.Spec{Name: "loose", Role: chain.Limit}, func(_ *chain.Input, out *chain.Output) { out.StepSize = chain.Known(1) }}
	tolerance := 0.0
	if backend.String() != "go" {
		tolerance = 1e-5
	}
	scheduled := func(scope *model.Scope, x *graph.Node) *graph.Node {
		cosineschedule.New(scope, x.Graph(), x.DType()).PeriodSteps(50).LearningRate(0.02).Done()
		return graph.Add(network(scope.In("network"), x), mixed(scope, x))
	}
	all := optimizers()
	all["polyak"] = func() optimizer.Interface { return polyak{sgd().WithLearningRate(0.05)} }
	for name, opt := range all {
		t.Run(name, func(t *testing.T) {
			options, seen := recorded(t, loose)
			plain := train.NewTrainer(backend, newStore(), scheduled, loss.MeanSquaredError, opt(), nil, nil)
			watched := newTrainer(scheduled, opt(), options).FollowPlans()
			for trainer, steps := range map[*train.Trainer]stepper{plain: plain, watched.Trainer: watched} {
				for i := range uint64(unplanned + 20) {
					if i == unplanned+10 {
						freeze(trainer, "/hidden", true)
					}
					_, err := steps.TrainStep(draw(i, 16).batch())
					check(t, err)
				}
			}
			// A measured optimizer follows no plan while some of its weights are frozen.
			planned := map[bool]int{false: 20, true: 10}[seen.seen[0].Optimizer.Measured]
			if wantNearVariables(t, watched.Store(), plain.Store(), tolerance, "/metrics"); seen.lateSteps() != planned {
				t.Errorf("only %d steps were planned", seen.lateSteps())
			}
		})
	}
}

func TestAResumedRunFollowsTheSamePlans(t *testing.T) {
	const steps = 600
	for _, name := range []string{"momentum", "adamw", "measured"} {
		opt := optimizers()[name]
		options, seen := watchedIn(recipe.Auto, steps)
		unbroken := newTrainer(network, opt(), options).FollowPlans()
		run(t, unbroken, stream{}, steps)
		// One stop is between two planned steps, and one before a step that carries out what was put off.
		stops := map[bool]int{}
		for i := 1; i < steps-10; i++ {
			if seen.seen[i-1].Late {
				stops[seen.seen[i].Late] = i
			}
		}
		for _, isLate := range []bool{true, false} {
			t.Run(fmt.Sprint(name, stops[isLate]), func(t *testing.T) {
				dir, stop := t.TempDir(), stops[isLate]
				stopped, saver := checkpointed(t, dir, opt(), options)
				run(t, stopped.FollowPlans(), stream{}, stop)
				check(t, saver.Save())
				resumed, _ := checkpointed(t, dir, opt(), options)
				_, err := resumed.FollowPlans().NewLoop().RunToGlobalStep(resumed.Dataset(stream{from: stop}), steps)
				check(t, err)
				if wantSameVariables(t, resumed.Store(), unbroken.Store(), "/metrics"); stop == 0 || resumed.Decision() != unbroken.Decision() {
					t.Errorf("the last decision is %+v, want %+v", resumed.Decision(), unbroken.Decision())
				}
			})
		}
	}
}

func TestPlansWaitForNewWeightsAndEndWithAccumulation(t *testing.T) {
	tasks := func(scope *model.Scope, spec any, x *graph.Node) *graph.Node {
		return linear(scope.In("task%d", spec), x)
	}
	trained := func(follows bool) (*estune.Trainer, *record) {
		options, seen := recorded(t, shrinking(0.02, 1e6))
		trainer := estune.NewTrainer(backend, newStore(), tasks, loss.MeanSquaredError, sgd(), nil, nil, options)
		if follows {
			trainer.FollowPlans()
		}
		for i := range unplanned + 31 {
			if i == unplanned+20 {
				check(t, trainer.AccumulateGradients(2))
			}
			batch := draw(uint64(i), 16).batch()
			batch.Spec = i / (unplanned + 5) * (i % 2)
			_, err := trainer.TrainStep(batch)
			check(t, err)
		}
		check(t, trainer.Flush())
		return trainer, seen
	}
	got, seen := trained(true)
	want, _ := trained(false)
	if wantNearVariables(t, got.Store(), want.Store(), 1e-12, "/metrics"); seen.lateSteps() != 19 || seen.seen[unplanned+5].Late {
		t.Errorf("%d steps were planned, want the 20 before the accumulation but the new task's first", seen.lateSteps())
	}
}
