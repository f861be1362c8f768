package gomlx_test

import (
	"slices"
	"testing"

	"github.com/gomlx/gomlx/ml/model/checkpoint"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/plugins/batchgrowth"
)

const allSums = chain.MeasureProbe | chain.MeasureDistance | chain.MeasureWeights | chain.MeasureMetric

func TestDefaultChainTrainsWithoutARate(t *testing.T) {
	for name, opt := range optimizers() {
		t.Run(name, func(t *testing.T) {
			trainer := newTrainer(linear, opt(), estune.Options{})
			run(t, trainer, stream{}, 500)
			if miss := combine(weightsOf(trainer.Store()), -1, []float64{1, -2, 3}); inner(miss, miss) > 0.05 {
				t.Errorf("the weights miss the truth by %v", miss)
			}
		})
	}
}

func TestMonitorModeChangesNoBit(t *testing.T) {
	for name, opt := range optimizers() {
		for _, accumulate := range []int{1, 3} {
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
				wantSameVariables(t, watched.Store(), plain.Store(), "/acc_grads", "/metrics")
				if seen.seen[5].Probe.StepNormSq == 0 {
					t.Error("no probe was taken")
				}
			})
		}
	}
}

func TestResumedRunEqualsTheUnbrokenOne(t *testing.T) {
	for name, opt := range optimizers() {
		// The batch grows to three parts after the fifth, so these stop at each point of an accumulation.
		for _, stop := range []int{3, 8, 9, 10} {
			t.Run(name, func(t *testing.T) {
				build := func(dir string) (*estune.Trainer, *checkpoint.Handler) {
					store := newStore()
					saver, err := checkpoint.Build(store).Dir(dir).Done()
					check(t, err)
					return estune.NewTrainer(backend, store, network, loss.MeanSquaredError, opt(), nil, nil, estune.Options{
						Budget: 30 * 16,
						Recipe: recipe.Options{
							Builtins: slices.DeleteFunc(recipe.Names(), func(name string) bool { return name == batchgrowth.Name || name == "tensorboard" }),
							Extra:    []chain.Plugin{asking(allSums), growing(4, 48)},
						},
					}), saver
				}
				unbroken, _ := build(t.TempDir())
				run(t, unbroken, stream{}, 30)

				dir := t.TempDir()
				stopped, saver := build(dir)
				run(t, stopped, stream{}, stop)
				check(t, saver.Save())
				resumed, _ := build(dir)
				_, err := resumed.NewLoop().RunToGlobalStep(resumed.Dataset(stream{from: stop}), 30)
				check(t, err)
				wantSameVariables(t, resumed.Store(), unbroken.Store(), "/metrics")
				if got, want := resumed.Decision(), unbroken.Decision(); got != want || resumed.Chain().Samples() != 30*16 {
					t.Errorf("the last decision is %+v after %d samples, want %+v", got, resumed.Chain().Samples(), want)
				}
			})
		}
	}
}
