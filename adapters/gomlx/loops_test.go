package gomlx_test

import (
	"errors"
	"testing"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
)

func TestEvaluationWorksAfterAHookHasFailed(t *testing.T) {
	trainer := newTrainer(linear, sgd(), estune.Options{Budget: 1000})
	loop, data := trainer.NewLoop(), trainer.Dataset(stream{end: 5})
	loop.OnStep("failing", 0, func(*train.Loop, []*tensors.Tensor) error { return errors.New("the disk is full") })
	_, err := loop.RunEpochs(data, 2)
	wantError(t, err, "the disk is full")
	for _, eval := range []func(train.Dataset) ([]*tensors.Tensor, error){trainer.Eval, trainer.Trainer.Eval} {
		_, err = eval(data)
		check(t, err)
	}
	if steps := trainer.Chain().Steps(); steps != 1 {
		t.Errorf("%d updates were made", steps)
	}
}

func TestEpochsThatAreRunOneByOneAreOneRun(t *testing.T) {
	byEpoch, whole := newTrainer(linear, sgd(), estune.Options{FixedBatch: true}), newTrainer(linear, sgd(), estune.Options{FixedBatch: true})
	byEpoch.Chain().Warnings, whole.Chain().Warnings = nil, nil
	loop := byEpoch.NewLoop()
	for epoch := range 3 {
		_, err := loop.RunEpochs(byEpoch.Dataset(stream{from: 20 * epoch, end: 20 * (epoch + 1)}), 1)
		check(t, err)
	}
	_, err := whole.NewLoop().RunEpochs(whole.Dataset(stream{end: 60}), 1)
	check(t, err)
	wantWeights(t, byEpoch.Store(), weightsOf(whole.Store()))
}

func TestTheDecidedRateIsAppliedInSpiteOfAdamsBackoff(t *testing.T) {
	backingOff := func() optimizer.Interface { return optimizer.Adam().LearningRate(0.01).WithBackoffSteps(3).Done() }
	for _, mode := range []recipe.Mode{recipe.Auto, recipe.Monitor} {
		trainer := newTrainer(linear, backingOff(), estune.Options{Recipe: recipe.Options{Mode: mode}, Budget: 100})
		plain := train.NewTrainer(backend, newStore(), linear, loss.MeanSquaredError, backingOff(), nil, nil)
		before := start()
		for k := range uint64(5) {
			step(t, trainer, draw(k, 8))
			_, err := plain.TrainStep(draw(k, 8).batch())
			check(t, err)
			after := weightsOf(trainer.Store())
			if rate := trainer.Decision().StepSize; (rate > 0) != (after[0] != before[0]) {
				t.Errorf("%s mode, step %d: the rate is %g, and a weight went from %g to %g", mode, k, rate, before[0], after[0])
			}
			before = after
		}
		if mode == recipe.Monitor {
			wantSameVariables(t, trainer.Store(), plain.Store(), "/metrics")
		}
	}
}
