package gomlx_test

import (
	"math"
	"slices"
	"testing"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

func recovering(seen *record) estune.Options {
	return estune.Options{Budget: 200 * 16, FixedBatch: true, Recipe: recipe.Options{Extra: []chain.Plugin{seen}}}
}

// wreck multiplies the last layer, as one terrible update would.
func wreck(t *testing.T, store *model.Store, factor float64) {
	v := store.GetVariable("/out/dense/weights")
	values := tensors.MustCopyFlatData[float64](v.MustValue())
	for i := range values {
		values[i] *= factor
	}
	check(t, v.SetValue(tensors.FromFlatDataAndDimensions(values, v.Shape().Dimensions...)))
}

func cloned(t *testing.T, store *model.Store) *model.Store {
	clone := model.NewStore()
	for v := range store.IterVariables() {
		if v.HasValue() {
			value, err := v.MustValue().LocalClone()
			check(t, err)
			clone.VariableWithValue(v.Path(), value)
		}
	}
	return clone
}

func TestRecoveryPutsBackWeightsMomentsAndStatistics(t *testing.T) {
	for name, opt := range optimizers() {
		for _, factor := range []float64{300, math.NaN()} {
			seen := &record{}
			trainer := newTrainer(network, opt(), recovering(seen))
			trainer.Chain().Warnings = nil
			var kept, before *model.Store
			var keptMean any
			for i := range uint64(200) {
				if i == 100 {
					wreck(t, trainer.Store(), factor)
				}
				before = cloned(t, trainer.Store())
				step(t, trainer, draw(i, 16))
				switch mean := trainer.Store().GetVariable("/running_mean").MustValue().Value(); {
				case trainer.Decision().Keep:
					kept, keptMean = before, mean
				case trainer.Decision().GoBack:
					wantSameVariables(t, trainer.Store(), kept, "/estune", "/metrics", "/"+optimizer.Scope, "/global_step", "/#", "/running_mean")
					if mean != keptMean {
						t.Errorf("%s: the running mean is %v, want %v", name, mean, keptMean)
					}
				}
			}
			if early, late := meanLoss(seen.seen[80:100]), meanLoss(seen.seen[180:]); seen.count(chain.EventRecovery) != 1 || !(late < 1.2*early) {
				t.Errorf("%s, times %g: the loss went from %g to %g, with the events %v", name, factor, early, late, seen.events)
			}
		}
	}
}

func meanLoss(steps []chain.Observation) (mean float64) {
	for _, o := range steps {
		mean += o.Loss / float64(len(steps))
	}
	return mean
}

func TestAShiftInTheDataIsNoCollapse(t *testing.T) {
	seen := &record{}
	trainer := newTrainer(network, optimizers()["adamw"](), recovering(seen))
	check(t, trainer.AccumulateGradients(2))
	run(t, trainer, stream{alter: func(i int, r rows) {
		for j := range r.y {
			r.y[j] += 30 * float64(i/100)
		}
	}}, 200)
	if seen.count("shift") != 1 || slices.ContainsFunc(seen.decisions, func(d chain.Decision) bool { return d.Skip }) {
		t.Errorf("the events are %v", seen.events)
	}
}

func TestRecoveryAfterAResumeEqualsTheUnbrokenOne(t *testing.T) {
	finish := func(stop int) *estune.Trainer {
		dir, seen := t.TempDir(), &record{}
		trainer, saver := checkpointed(t, dir, optimizers()["adamw"](), recovering(seen))
		for i := range 130 {
			if i == stop {
				check(t, saver.Save())
				trainer, _ = checkpointed(t, dir, optimizers()["adamw"](), recovering(seen))
			}
			if trainer.Chain().Warnings = nil; i == 100 {
				wreck(t, trainer.Store(), 300)
			}
			step(t, trainer, draw(uint64(i), 16))
		}
		if seen.count(chain.EventRecovery) != 1 {
			t.Errorf("stopped at %d, the events are %v", stop, seen.events)
		}
		return trainer
	}
	unbroken := finish(-1)
	for _, stop := range []int{99, 105} {
		resumed := finish(stop)
		wantSameVariables(t, resumed.Store(), unbroken.Store(), "/metrics")
		if resumed.Store().GetVariable("/estune/good/out/dense/weights").Trainable {
			t.Error("the copy has become trainable")
		}
	}
}
