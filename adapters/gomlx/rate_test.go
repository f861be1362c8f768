package gomlx_test

import (
	"math"
	"os"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/model/checkpoint"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/ml/train/optimizer/cosineschedule"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/pkg/chain"
)

func rateVariable(trainer *estune.Trainer) *model.Variable {
	return optimizer.LearningRateVar(trainer.Store().RootScope(), dtypes.Float64, 0)
}

// halving limits two steps of every three to half of the program's own.
func halving() chain.Plugin {
	return plugin{chain.Spec{Name: "halving", Role: chain.Limit}, func(in *chain.Input, out *chain.Output) {
		if in.Step%3 != 0 {
			out.StepSize = chain.Known(in.Observation.OwnStepSize.Or(0) / 2)
		}
	}}
}

func TestTheRateVariableShowsTheRateInForceAndNeverFeedsBack(t *testing.T) {
	shrink := func(scope *model.Scope, g *graph.Graph) {
		rate := optimizer.LearningRateVar(scope, dtypes.Float64, 0.1)
		rate.SetNodeValue(graph.MulScalar(rate.NodeValue(g), 0.9))
	}
	for name, c := range map[string]struct {
		inModel func(*model.Scope, *graph.Graph)
		outside map[int]float64
		own     func(step float64) float64
	}{
		"constant": {own: func(float64) float64 { return 0.1 }},
		"outside":  {outside: map[int]float64{1: 0.03, 4: 0.02}, own: func(k float64) float64 { return []float64{0.1, 0.1, 0.03, 0.03, 0.03, 0.02, 0.02}[int(k)] }},
		"cosine": {inModel: func(scope *model.Scope, g *graph.Graph) {
			cosineschedule.New(scope, g, dtypes.Float64).LearningRate(0.1).PeriodSteps(8).Done()
		}, own: func(k float64) float64 { return 0.05 * (1 + math.Cos(math.Pi*k/8)) }},
		"shrunk in the model": {inModel: shrink, own: func(k float64) float64 { return 0.1 * math.Pow(0.9, k+1) }},
		"shrunk after the update": {
			inModel: func(scope *model.Scope, g *graph.Graph) { train.AddPerStepUpdateGraphFn(scope, g, shrink) },
			own:     func(k float64) float64 { return 0.1 * math.Pow(0.9, k) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			options, seen := recorded(t, halving(), asking(chain.MeasureProbe))
			trainer := newTrainer(func(scope *model.Scope, x *graph.Node) *graph.Node {
				if c.inModel != nil {
					c.inModel(scope, x.Graph())
				}
				return linear(scope, x)
			}, sgd().WithDecay(false), options)
			loop := trainer.NewLoop()
			loop.OnStep("watch", 0, func(loop *train.Loop, _ []*tensors.Tensor) error {
				if shown, d := rateVariable(trainer).MustValue().Value(), trainer.Decision(); shown != d.StepSize && (d.Limited() || c.inModel == nil) {
					t.Errorf("step %d shows the rate %v, want %v", loop.LoopStep, shown, d.StepSize)
				}
				if rate, ok := c.outside[loop.LoopStep]; ok {
					return rateVariable(trainer).SetValue(tensors.FromScalar(rate))
				}
				return nil
			})
			_, err := loop.RunSteps(trainer.Dataset(stream{}), 7)
			check(t, err)
			for k, o := range seen.seen {
				near(t, "the own rate", o.OwnStepSize.Or(0), c.own(float64(k)), 1e-12)
			}
		})
	}
}

func TestTheRateIsShownThroughAnAccumulationAndAFlush(t *testing.T) {
	options, seen := recorded(t, fixedStep(0.02))
	trainer := newTrainer(linear, sgd().WithDecay(false), options)
	check(t, trainer.AccumulateGradients(2))
	for i, want := range []float64{0.1, 0.02, 0.02} {
		step(t, trainer, draw(uint64(i), 16))
		near(t, "the rate shown", rateVariable(trainer).MustValue().Value().(float64), want, 0)
	}
	check(t, trainer.Flush())
	check(t, trainer.AccumulateGradients(1))
	step(t, trainer, draw(3, 16))
	for _, o := range seen.seen {
		near(t, "the own rate", o.OwnStepSize.Or(0), 0.1, 0)
	}
}

// gomlx's NewTrainer deletes a loaded rate, but not one that is loaded after it.
func TestTheOwnRateSurvivesACheckpoint(t *testing.T) {
	ownRateAfter := func(dir string, opt optimizer.Interface, options estune.Options, leaveOutState bool) float64 {
		trainer := newTrainer(network, opt, options)
		config := checkpoint.Build(trainer.Store()).Dir(dir)
		if leaveOutState {
			config = config.ExcludeAllParams()
		}
		_, err := config.Done()
		check(t, err)
		trainer.Chain().Warnings = nil
		for !trainer.Decided() {
			step(t, trainer, draw(9, 16))
		}
		return trainer.Chain().Last().Observation.OwnStepSize.Or(0)
	}
	dir := t.TempDir()
	options, _ := recorded(t, fixedStep(0.02))
	stopped, saver := checkpointed(t, dir, sgd().WithDecay(false), options)
	step(t, stopped, draw(0, 16))
	check(t, rateVariable(stopped).SetValue(tensors.FromScalar(0.07)))
	step(t, stopped, draw(1, 16))
	check(t, saver.Save())
	for _, leaveOutState := range []bool{false, true} {
		options, _ = recorded(t, fixedStep(0.02))
		near(t, "the own rate", ownRateAfter(dir, sgd().WithDecay(false), options, leaveOutState), 0.07, 0)
	}

	dir = t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/format2/adamw-18")))
	near(t, "an old checkpoint's own rate", ownRateAfter(dir, optimizer.Adam().LearningRate(5).Done(), growingOptions(), false), 0.01, 0)
}

func TestANewTrainerMayCarryOnAtTheRateShown(t *testing.T) {
	options, _ := recorded(t, fixedStep(0.02))
	first := newTrainer(linear, sgd().WithDecay(false), options)
	step(t, first, draw(0, 16))
	options, seen := recorded(t)
	second := estune.NewTrainer(backend, first.Store(), linear, loss.MeanSquaredError, sgd().WithDecay(false), nil, nil, options)
	check(t, rateVariable(second).SetValue(tensors.FromScalar(0.02)))
	step(t, second, draw(1, 16))
	near(t, "the own rate", seen.seen[0].OwnStepSize.Or(0), 0.02, 0)
}
