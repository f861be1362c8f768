package run

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"slices"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"

	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/pkg/sampler"
)

// Task is what a run trains.
type Task struct {
	// Settings have their defaults filled in.
	Settings Settings
	Data     *data.Set
	Model    models.Fn
	Backend  compute.Backend
	Store    *model.Store
}

// newTask reads the data and settles the defaults. It writes nothing into the run's folder.
func newTask(ctx context.Context, s Settings, backend compute.Backend, progress io.Writer) (*Task, error) {
	s.Data = cmp.Or(s.Data, defaultData(s.Model))
	set, err := data.Open(ctx, s.Data, progress)
	if err != nil {
		return nil, err
	}
	if err := s.fillDefaults(set, backend.String() != "go"); err != nil {
		return nil, err
	}
	task := &Task{Settings: s, Data: set, Backend: backend, Store: models.NewStore(*s.Seed)}
	task.Model, err = newModel(s.Model, s.Width, set)
	return task, err
}

func (s *Settings) fillDefaults(set *data.Set, accelerated bool) (err error) {
	s.Model = cmp.Or(s.Model, defaultModel(set))
	preset, n := presets[s.Model], set.Train.Len()
	if s.Model == resnet18 && accelerated {
		preset = acceleratedResNet
	}
	s.Width, s.Batch = cmp.Or(s.Width, preset.width), cmp.Or(s.Batch, min(preset.batch, n))
	s.Optimizer, s.Rate = cmp.Or(s.Optimizer, preset.optimizer), cmp.Or(s.Rate, AutoRate)
	s.Sampler = cmp.Or(s.Sampler, sampler.Normal)
	s.WeightDecay, s.Seed = cmp.Or(s.WeightDecay, new(defaultWeightDecay(s))), cmp.Or(s.Seed, new(int64(1)))
	if s.Batch > n {
		return fmt.Errorf("--batch is %d, and %s has only %d training samples", s.Batch, set.Name, n)
	}
	if s.Steps == 0 {
		steps := math.Ceil(cmp.Or(s.Epochs, float64(preset.epochs)) * float64(n) / float64(s.Batch))
		if s.Epochs == 0 {
			// Another batch size keeps the default number of samples.
			steps = max(steps, float64(preset.steps*preset.batch/s.Batch))
		}
		if steps > maxSteps {
			return fmt.Errorf("--epochs %g takes more than %d steps", s.Epochs, maxSteps)
		}
		s.Steps = int(steps)
	}
	// A run may be resumed from another folder.
	if !data.IsName(s.Data) {
		s.Data, err = filepath.Abs(s.Data)
	}
	if s.Config != "" && err == nil {
		s.Config, err = filepath.Abs(s.Config)
	}
	return err
}

// dataChecksum tells whether a run goes on with the data that it began with.
func (t *Task) dataChecksum() string {
	return fmt.Sprintf("%08x%08x", t.Data.Train.Checksum(), t.Data.Test.Checksum())
}

// uploadedBatch has the prefetcher copy a batch to the device, so that the step does not wait for that.
func (t *Task) uploadedBatch(indices []int, views []uint64) train.Batch {
	batch := t.Data.Train.Batch(indices, views)
	for _, value := range slices.Concat(batch.Inputs, batch.Labels) {
		_ = value.MaterializeOnDevice(t.Backend, false, 0) // The step tries again, and reports the failure.
	}
	return batch
}

// budget is the length of the run in samples.
func (t *Task) budget() int64 { return int64(t.Settings.Steps) * int64(t.Settings.Batch) }

func (t *Task) String() string {
	s := &t.Settings
	rate := "an automatic step size"
	if s.Rate != AutoRate {
		rate = "the rate " + s.Rate
	}
	return fmt.Sprintf("%s on %s, %s with %s, %d steps of %d samples (%.3g epochs)",
		s.Model, t.Data.Name, s.Optimizer, rate, s.Steps, s.Batch, float64(t.budget())/float64(t.Data.Train.Len()))
}
