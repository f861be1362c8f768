package gomlx_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/model/checkpoint"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/batchgrowth"
	"github.com/estune/estune/plugins/tensorboard"
)

// growingOptions is the default chain, but that the batch grows to three parts after the fifth.
func growingOptions() estune.Options {
	return estune.Options{Budget: 30 * 16, Recipe: recipe.Options{
		Builtins: slices.DeleteFunc(recipe.Names(), func(name string) bool { return name == batchgrowth.Name || name == tensorboard.Name }),
		Extra:    []chain.Plugin{asking(allSums), growing(4, 48)},
	}}
}

func checkpointed(t *testing.T, dir string, opt optimizer.Interface, options estune.Options, configure ...func(*checkpoint.Config) *checkpoint.Config,
) (*estune.Trainer, *checkpoint.Handler) {
	t.Helper()
	store := newStore()
	config := checkpoint.Build(store).Dir(dir).Keep(-1)
	for _, c := range configure {
		config = c(config)
	}
	saver, err := config.Done()
	check(t, err)
	return estune.NewTrainer(backend, store, network, loss.MeanSquaredError, opt, nil, nil, options), saver
}

func wantSameRun(t *testing.T, resumed, unbroken *estune.Trainer) {
	t.Helper()
	wantSameVariables(t, resumed.Store(), unbroken.Store(), "/metrics")
	if got, want := resumed.Decision(), unbroken.Decision(); got != want || resumed.Chain().Samples() != 30*16 {
		t.Errorf("the last decision is %+v after %d samples, want %+v", got, resumed.Chain().Samples(), want)
	}
	for v := range resumed.Store().IterVariables() {
		if other := unbroken.Store().GetVariable(v.Path()); other != nil && v.Trainable != other.Trainable {
			t.Errorf("%s has become trainable", v.Path())
		}
	}
}

func TestResumedRunEqualsTheUnbrokenOne(t *testing.T) {
	for name, opt := range optimizers() {
		t.Run(name, func(t *testing.T) {
			unbroken := newTrainer(network, opt(), growingOptions())
			run(t, unbroken, stream{}, 30)
			// These stop before the growth, and at each point of an accumulation.
			for _, stop := range []int{3, 8, 9, 10} {
				dir := t.TempDir()
				stopped, saver := checkpointed(t, dir, opt(), growingOptions())
				run(t, stopped, stream{}, stop)
				check(t, saver.Save())
				resumed, _ := checkpointed(t, dir, opt(), growingOptions())
				_, err := resumed.NewLoop().RunToGlobalStep(resumed.Dataset(stream{from: stop}), 30)
				check(t, err)
				wantSameRun(t, resumed, unbroken)
			}
		})
	}
}

// unaveraged is the latest automatic step in the units of the releases that did not average.
func unaveraged(trainer *estune.Trainer) float64 {
	s := &trainer.Chain().Last().Signals
	return s.Number(signals.AutoStep).Or(0) * s.Number(signals.WarmUp).Or(0) * s.Number(signals.Decay).Or(0)
}

// The checkpoints are release 0.1.0's, after one and two of an update's three batches.
func TestFormat1ResumesInTheMiddleOfAnUpdate(t *testing.T) {
	momentum := optimizers()["momentum"]
	// That release made this update next.
	const update, partNormSq, stepSize = 7, 79.84590565295208, 0.020715710687102207
	for _, stop := range []int{9, 10} {
		dir := t.TempDir()
		check(t, os.CopyFS(dir, os.DirFS(fmt.Sprint("testdata/format1/", stop))))
		resumed, _ := checkpointed(t, dir, momentum(), growingOptions())
		for i := stop; i <= 10; i++ {
			_, err := resumed.TrainStep(draw(uint64(i), 16).batch())
			check(t, err)
		}
		got := resumed.Chain().Last().Observation
		if got.Parts != 3 || resumed.Chain().Steps() != update {
			t.Fatalf("from step %d: update %d has %d parts", stop, resumed.Chain().Steps(), got.Parts)
		}
		near(t, "the parts' norm", got.PartNormSq.Or(0), partNormSq, 1e-9)
		near(t, "the step", unaveraged(resumed), stepSize, 0.75)
	}
}

// The checkpoints are those of the release at 70002df, at each point of an update of three batches. Beside each is the
// update that the release made next.
func TestFormat2Resumes(t *testing.T) {
	for _, name := range []string{"momentum", "adamw"} {
		for _, stop := range []int{17, 18, 19} {
			fixture, dir := fmt.Sprint("testdata/format2/", name, "-", stop), t.TempDir()
			check(t, os.CopyFS(dir, os.DirFS(fixture)))
			var want struct {
				Steps       int64
				Observation chain.Observation
				StepSize    float64 `json:"step_size"`
			}
			data, err := os.ReadFile(fixture + ".next.json")
			check(t, errors.Join(err, json.Unmarshal(data, &want)))

			resumed, _ := checkpointed(t, dir, optimizers()[name](), growingOptions())
			for i := stop; i < 20; i++ {
				step(t, resumed, draw(uint64(i), 16))
			}
			got, next := resumed.Chain().Last(), &want.Observation
			if resumed.Chain().Steps() != want.Steps || got.Observation.Parts != 3 || len(got.Events) > 0 {
				t.Fatalf("%s: update %d has %d parts and the events %v", fixture, resumed.Chain().Steps(), got.Observation.Parts, got.Events)
			}
			near(t, "the loss", got.Observation.Loss, next.Loss, 1e-9)
			near(t, "the second moment", got.Observation.SecondMoment().Or(0), next.SecondMoment().Or(0), 1e-9)
			near(t, "the parts' norm", got.Observation.PartNormSq.Or(0), next.PartNormSq.Or(0), 1e-9)
			near(t, "the distance", got.Observation.DistanceSq.Or(0), next.DistanceSq.Or(0), 1e-9)
			near(t, "the curvature", got.Observation.Probe.Curvature, next.Probe.Curvature, 1e-9)
			if ratio := unaveraged(resumed) / want.StepSize; ratio < 0.25 || ratio > 4 {
				t.Errorf("%s: the step is %g times the release's", fixture, ratio)
			}
			run(t, resumed, stream{from: 20}, 10)
		}
	}
}

func TestSaveAndRestoreForOwnCheckpoints(t *testing.T) {
	adam := optimizers()["adamw"]
	unbroken, stopped := newTrainer(network, adam(), growingOptions()), newTrainer(network, adam(), growingOptions())
	run(t, unbroken, stream{}, 30)
	run(t, stopped, stream{}, 10)
	data, err := stopped.Save()
	check(t, err)

	resumed := newTrainer(network, adam(), growingOptions())
	check(t, resumed.Restore(data))
	wantError(t, resumed.Restore(data[:len(data)/2]), "damaged or cut off")
	wantError(t, resumed.Restore([]byte(`{"format": 4}`)), "format 4")
	for v := range stopped.Store().IterVariables() {
		value, err := v.MustValue().LocalClone()
		check(t, err)
		resumed.Store().VariableWithValue(v.Path(), value)
	}
	run(t, resumed, stream{from: 10}, 20)
	wantSameRun(t, resumed, unbroken)
}

type unsavable struct{ plugin }

func (unsavable) Save() ([]byte, error)     { return nil, errors.New("no answer") }
func (unsavable) Restore(int, []byte) error { return nil }

func TestWeightsResumeWhereTheStateCannot(t *testing.T) {
	for name, c := range map[string]struct {
		extra     []chain.Plugin
		configure func(*checkpoint.Config) *checkpoint.Config
		alter     func(*model.Store) error
	}{
		"no parameters":     {configure: (*checkpoint.Config).ExcludeAllParams},
		"global step reset": {alter: func(store *model.Store) error { return optimizer.DeleteGlobalStep(store) }},
		"plugin unsaved":    {extra: []chain.Plugin{unsavable{asking(0).(plugin)}}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			options, _ := recorded(t, append(c.extra, fixedStep(0.01))...)
			stopped, saver := checkpointed(t, dir, sgd(), options)
			run(t, stopped, stream{}, 5)
			check(t, saver.Save())

			options, seen := recorded(t, fixedStep(0), asking(chain.MeasureDistance))
			resumed, _ := checkpointed(t, dir, sgd(), options, func(config *checkpoint.Config) *checkpoint.Config {
				if c.configure != nil {
					return c.configure(config)
				}
				return config.Immediate()
			})
			if c.alter != nil {
				check(t, c.alter(resumed.Store()))
			}
			run(t, resumed, stream{}, 1)
			const path = "/out/dense/weights"
			if !resumed.Store().GetVariable(path).MustValue().Equal(stopped.Store().GetVariable(path).MustValue()) {
				t.Error("the weights were lost")
			}
			if seen.count("state_dropped") != 1 || seen.seen[0].DistanceSq != chain.Known(0) {
				t.Errorf("the events are %v, and the distance %v", seen.events, seen.seen[0].DistanceSq)
			}
		})
	}
}

func TestMeanOfCheckpointsStillLoads(t *testing.T) {
	dir := t.TempDir()
	trainer, saver := checkpointed(t, dir, optimizers()["adamw"](), growingOptions())
	// The first checkpoint is in mid-accumulation, and the second is not.
	for _, steps := range []int{10, 1} {
		run(t, trainer, stream{}, steps)
		check(t, saver.Save())
	}
	averaged, _ := checkpointed(t, dir, optimizers()["adamw"](), growingOptions(), func(c *checkpoint.Config) *checkpoint.Config { return c.TakeMean(2, backend) })
	run(t, averaged, stream{}, 3)
}
