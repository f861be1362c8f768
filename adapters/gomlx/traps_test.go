package gomlx_test

import (
	"iter"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/graph/nanlogger"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/layers/norm"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/ml/train/optimizer/cosineschedule"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// descend is plain SGD on the linear model, for updates made of the given numbers of the stream's batches.
func descend(rate float64, parts ...int) []float64 {
	x, next := start(), 0
	for _, n := range parts {
		g := make([]float64, features)
		for range n {
			g, next = combine(g, 1/float64(n), draw(uint64(next), 16).gradient(x)), next+1
		}
		x = combine(x, -rate, g)
	}
	return x
}

func TestOwnSchedulesAreReportedAndDoNotBendTheStep(t *testing.T) {
	scheduled := func(scope *model.Scope, x *graph.Node) *graph.Node {
		cosineschedule.New(scope, x.Graph(), dtypes.Float64).LearningRate(0.4).PeriodSteps(8).Done()
		return linear(scope, x)
	}
	for name, c := range map[string]struct {
		model func(*model.Scope, *graph.Node) *graph.Node
		opt   optimizer.Interface
		own   func(step float64) float64
	}{
		"decay":  {linear, sgd().WithLearningRate(0.3), func(step float64) float64 { return 0.3 / math.Sqrt(step+1) }},
		"cosine": {scheduled, sgd().WithDecay(false), func(step float64) float64 { return 0.2 * (1 + math.Cos(math.Pi*step/8)) }},
	} {
		t.Run(name, func(t *testing.T) {
			options, seen := recorded(t, fixedStep(0.05), asking(chain.MeasureProbe))
			trainer := newTrainer(c.model, c.opt, options)
			run(t, trainer, stream{}, 5)
			wantWeights(t, trainer.Store(), descend(0.05, 1, 1, 1, 1, 1))
			for i, o := range seen.seen {
				near(t, "the own step", o.OwnStepSize.Or(0), c.own(float64(i)), 1e-12)
			}
		})
	}
}

func TestRateSetFromAHookIsTheOwnRate(t *testing.T) {
	options, _ := recorded(t)
	trainer := newTrainer(linear, sgd().WithDecay(false).WithLearningRate(0.5), options)
	check(t, optimizer.LearningRateVar(trainer.Store().RootScope(), dtypes.Float64, 0).SetValue(tensors.FromScalar(0.03)))
	run(t, trainer, stream{}, 2)
	wantWeights(t, trainer.Store(), descend(0.03, 1, 1))
}

func TestAccumulationMayChangeInMidRun(t *testing.T) {
	options, _ := recorded(t, fixedStep(0.05))
	trainer := newTrainer(linear, sgd(), options)
	check(t, trainer.AccumulateGradients(2))
	run(t, trainer, stream{}, 4)
	check(t, trainer.AccumulateGradients(4))
	run(t, trainer, stream{from: 4}, 8)
	wantWeights(t, trainer.Store(), descend(0.05, 2, 2, 4, 4))
	if step := trainer.GlobalStep(); step != 4 {
		t.Errorf("the global step is %d", step)
	}
}

func TestAnyNumberOfBatchShapes(t *testing.T) {
	options, seen := recorded(t, fixedStep(0.01), asking(chain.MeasureProbe))
	run(t, newTrainer(linear, sgd(), options), stream{size: func(i int) int { return i + 1 }}, 40)
	if o := seen.seen[39]; o.BatchSize != 40 || o.Probe.StepNormSq == 0 {
		t.Errorf("the last observation is %+v", o)
	}
}

func TestDynamicAxes(t *testing.T) {
	if backend.String() != "go" {
		t.Skip("only the go backend has dynamic axes")
	}
	options, seen := recorded(t, fixedStep(0.05), asking(chain.MeasureNoise|chain.MeasureProbe))
	trainer := newTrainer(linear, sgd(), options)
	trainer.WithInputsDynamicAxes([]string{"batch", ""}).WithLabelsDynamicAxes([]string{"batch", ""})
	run(t, trainer, stream{}, 3)
	wantWeights(t, trainer.Store(), descend(0.05, 1, 1, 1))
	if !seen.noise[2].IsKnown() {
		t.Error("the noise was not measured")
	}
}

// prefetched reads one batch ahead. gomlx's dataset.Buffer does too, but races with itself when a loop stops early.
type prefetched struct{ train.Dataset }

func (p prefetched) Iter() iter.Seq2[train.Batch, error] {
	return func(yield func(train.Batch, error) bool) {
		next, stop := iter.Pull2(p.Dataset.Iter())
		defer stop()
		for batch, err, ok := next(); ok; {
			ahead, aheadErr, more := next()
			if !yield(batch, err) {
				return
			}
			batch, err, ok = ahead, aheadErr, more
		}
	}
}

func TestGrowthTakesEffectAtOnceUnderPrefetchingAndLosesNoBatch(t *testing.T) {
	for name, loop := range map[string]func(*train.Loop, train.Dataset) ([]*tensors.Tensor, error){
		"steps":  func(l *train.Loop, ds train.Dataset) ([]*tensors.Tensor, error) { return l.RunSteps(ds, 12) },
		"epochs": func(l *train.Loop, ds train.Dataset) ([]*tensors.Tensor, error) { return l.RunEpochs(ds, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			options, _ := recorded(t, fixedStep(0.05), growing(1, 64))
			trainer := newTrainer(linear, sgd(), options)
			_, err := loop(trainer.NewLoop(), trainer.Dataset(prefetched{stream{end: 12}}))
			check(t, err)
			wantWeights(t, trainer.Store(), descend(0.05, 1, 1, 4, 4, 2))
			if step := trainer.GlobalStep(); step != 12 {
				t.Errorf("the global step is %d", step)
			}
		})
	}
}

func TestAShortBatchDoesNotUndoGrowth(t *testing.T) {
	options, seen := recorded(t, fixedStep(0.01), growing(0, 32))
	run(t, newTrainer(linear, sgd(), options), stream{size: func(i int) int { return []int{16, 16, 1, 16, 16}[i] }}, 5)
	if got := []int{seen.seen[1].BatchSize, seen.seen[2].BatchSize}; !slices.Equal(got, []int{17, 32}) {
		t.Errorf("the batches are %v", got)
	}
}

// fixedRate creates the learning rate variable, and ignores it.
type fixedRate struct{ optimizer.Interface }

func (fixedRate) UpdateGraph(scope *model.Scope, g *graph.Graph, loss *graph.Node) {
	optimizer.LearningRateVar(scope, loss.DType(), 0.1).NodeValue(g)
	w := scope.GetVariable("w")
	w.SetNodeValue(graph.Sub(w.NodeValue(g), graph.MulScalar(scope.BuildTrainableVariablesGradientsGraph(loss)[0], 0.1)))
}

func TestMiswiredProgramsGetAnError(t *testing.T) {
	steps := func(loop *train.Loop, ds train.Dataset) error {
		_, err := loop.RunSteps(ds, 3)
		return err
	}
	for want, misuse := range map[string]func(*estune.Trainer) error{
		"would train nothing": func(tr *estune.Trainer) error { return steps(train.NewLoop(tr.Trainer), tr.Dataset(stream{})) },
		"own TrainStep": func(tr *estune.Trainer) error {
			step(t, tr, draw(0, 4))
			_, err := tr.Trainer.TrainStep(draw(0, 4).batch())
			return err
		},
		"Dataset returns": func(tr *estune.Trainer) error { return steps(tr.NewLoop(), stream{}) },
		"prefetcher":      func(tr *estune.Trainer) error { return steps(tr.NewLoop(), prefetched{tr.Dataset(stream{})}) },
		"on the estune Trainer": func(tr *estune.Trainer) error {
			check(t, tr.Trainer.AccumulateGradients(2))
			return steps(tr.NewLoop(), tr.Dataset(stream{}))
		},
		"store cannot be changed": func(tr *estune.Trainer) error { tr.SetStore(newStore()); return tr.Flush() },
		"no samples": func(tr *estune.Trainer) error {
			_, err := tr.TrainStep(train.Batch{})
			return err
		},
		"over 0 batches": func(tr *estune.Trainer) error { return tr.AccumulateGradients(0) },
		"optimizer.LearningRateVar": func(*estune.Trainer) error {
			_, err := newTrainer(linear, fixedRate{sgd()}, estune.Options{}).TrainStep(draw(0, 4).batch())
			return err
		},
		"momentum is 1": func(*estune.Trainer) error {
			return newTrainer(linear, estune.Momentum{Beta: 1}, estune.Options{}).Err()
		},
		"budget is -1": func(*estune.Trainer) error { return newTrainer(linear, sgd(), estune.Options{Budget: -1}).Err() },
		"unknown mode": func(*estune.Trainer) error {
			tr := newTrainer(linear, sgd(), estune.Options{Recipe: recipe.Options{Mode: "fast"}})
			return steps(tr.NewLoop(), tr.Dataset(stream{}))
		},
	} {
		t.Run(want, func(t *testing.T) { wantError(t, misuse(newTrainer(linear, sgd(), estune.Options{})), want) })
	}
}

func TestANonFiniteStepReachesNothing(t *testing.T) {
	for name, opt := range optimizers() {
		t.Run(name, func(t *testing.T) {
			finalStore := func(ds train.Dataset, steps int) (*model.Store, *record) {
				options, seen := recorded(t, fixedStep(0.01), asking(allSums))
				trainer := newTrainer(normalised, opt(), options)
				metrics, err := trainer.NewLoop().RunSteps(trainer.Dataset(ds), steps)
				check(t, err)
				if average := metrics[1].Value().(float64); !(average > 0) {
					t.Errorf("the average loss is %g", average)
				}
				return trainer.Store(), seen
			}
			// After two bad batches, this goes on as the clean stream does.
			faulty, seen := finalStore(stream{alter: func(i int, r rows) {
				if i >= 3 {
					later := draw(uint64(i-2), 16)
					copy(r.x, later.x)
					copy(r.y, later.y)
				}
				if i == 3 || i == 4 {
					r.x[2][0] = []float64{math.NaN(), math.Inf(1)}[i-3]
				}
			}}, 8)
			clean, cleanSeen := finalStore(stream{}, 6)
			wantSameVariables(t, faulty, clean, "/metrics", "/global_step", "/trainer", "/estune/own_rate")
			if seen.count(chain.EventSkip) != 1 || seen.seen[5].Probe != cleanSeen.seen[3].Probe {
				t.Errorf("the events are %v, and the next probe is %+v", seen.events, seen.seen[5].Probe)
			}
		})
	}
}

func TestARunOfNothingButNaNEndsWithAnError(t *testing.T) {
	trainer := newTrainer(linear, sgd(), estune.Options{})
	_, err := trainer.NewLoop().RunSteps(trainer.Dataset(stream{alter: func(_ int, r rows) { r.y[0] = math.NaN() }}), 1000)
	wantError(t, err, "not finite")
	wantWeights(t, trainer.Store(), start())
}

func TestGomlxBatchNormIsRefusedWhereItIsWrong(t *testing.T) {
	build := func(configure func(*norm.BatchNormBuilder) *norm.BatchNormBuilder) error {
		_, err := newTrainer(func(scope *model.Scope, x *graph.Node) *graph.Node {
			hidden := configure(norm.BatchNorm(scope, layers.NewDense(scope.In("hidden"), x, 4).WithBias(true).Done(), -1)).Done()
			return layers.NewDense(scope.In("out"), hidden, 1).WithBias(true).Done()
		}, sgd(), estune.Options{}).TrainStep(draw(0, 8).batch())
		return err
	}
	wantError(t, build(func(b *norm.BatchNormBuilder) *norm.BatchNormBuilder { return b.UseBackendInference(false) }), "wrong gradients")
	if err := build(func(b *norm.BatchNormBuilder) *norm.BatchNormBuilder { return b }); backend.String() == "go" {
		wantError(t, err, "BatchNorm")
	} else {
		check(t, err)
	}
	check(t, build(func(b *norm.BatchNormBuilder) *norm.BatchNormBuilder {
		return b.UseBackendInference(false).FrozenAverages(true)
	}))
}

func TestHooksAndParametersOfTheModelActAsInGomlx(t *testing.T) {
	constrained := func(scope *model.Scope, x *graph.Node) *graph.Node {
		y := linear(scope, x)
		train.AddPerStepUpdateGraphFn(scope, x.Graph(), func(scope *model.Scope, g *graph.Graph) {
			w := scope.GetVariable("w")
			w.SetNodeValue(graph.MaxScalar(w.NodeValue(g), 0))
		})
		return y
	}
	finish := func(trainer *train.Trainer, steps func(ds train.Dataset, n int)) {
		steps(stream{}, 4)
		trainer.Store().SetParam(optimizer.ParamClipStepByValue, 0.01)
		trainer.ResetComputationGraphs()
		steps(stream{from: 4}, 4)
	}
	plain := train.NewTrainer(backend, newStore(), constrained, loss.MeanSquaredError, sgd().WithLearningRate(0.01), nil, nil)
	finish(plain, func(ds train.Dataset, n int) {
		_, err := train.NewLoop(plain).RunSteps(ds, n)
		check(t, err)
	})
	options, _ := recorded(t, asking(allSums))
	tuned := newTrainer(constrained, sgd().WithLearningRate(0.01), options)
	finish(tuned.Trainer, func(ds train.Dataset, n int) { run(t, tuned, ds, n) })
	wantSameVariables(t, tuned.Store(), plain.Store(), "/metrics")
	if weightsOf(plain.Store())[1] != 0 {
		t.Errorf("the constraint did not act on %v", weightsOf(plain.Store()))
	}
}

func TestNaNLoggerAndEvaluationLeaveTrainingAlone(t *testing.T) {
	options, _ := recorded(t, fixedStep(0.05), asking(chain.MeasureProbe))
	trainer := newTrainer(linear, sgd(), options)
	var reported []string
	logger := nanlogger.New().WithHandler(func(trace *nanlogger.Trace) { reported = append(reported, trace.Scope...) })
	logger.AttachToTrainer(trainer.Trainer)
	trainer.Store().SetParam(optimizer.ParamNanLogger, logger)
	loop := trainer.NewLoop()
	loop.OnFirstStep("evaluate", 0, func(*train.Loop, []*tensors.Tensor) error {
		_, err := trainer.Eval(stream{end: 1})
		return err
	})
	ds := trainer.Dataset(stream{end: 4, alter: func(i int, r rows) { r.y[0] /= float64(min(1, 3-i)) }})
	_, err := loop.RunSteps(ds, 4)
	check(t, err)
	_, err = trainer.Eval(trainer.Dataset(stream{end: 1}))
	check(t, err)
	wantWeights(t, trainer.Store(), descend(0.05, 1, 1, 1))
	if !strings.Contains(strings.Join(reported, " "), "/w") {
		t.Errorf("the NaN logger reported %v", reported)
	}
}

func TestTasksWithDifferentWeightsShareAnUpdate(t *testing.T) {
	tasks := func(scope *model.Scope, spec any, x *graph.Node) *graph.Node {
		if spec == "own" {
			return linear(scope.In("own"), x)
		}
		return linear(scope, x)
	}
	options, _ := recorded(t, fixedStep(0.05), asking(allSums))
	trainer := estune.NewTrainer(backend, newStore(), tasks, loss.MeanSquaredError, sgd(), nil, nil, options)
	check(t, trainer.AccumulateGradients(2))
	want := map[any][]float64{nil: start(), "own": start()}
	for i, spec := range []any{nil, "own", "own", nil} {
		r := draw(uint64(i), 8)
		batch := r.batch()
		batch.Spec = spec
		_, err := trainer.TrainStep(batch)
		check(t, err)
		want[spec] = combine(want[spec], -0.05/2, r.gradient(want[spec]))
	}
	wantWeights(t, trainer.Store(), want[nil])
	near(t, "the other task's weight", trainer.Store().GetVariable("/own/w").MustValue().Value().([]float64)[1], want["own"][1], 1e-10)
}
