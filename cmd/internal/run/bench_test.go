package run

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"

	"github.com/estune/estune/adapters/gomlx/models"
)

// bareSteps times plain gomlx on a task's model, with batches that are on the device already.
type bareSteps struct {
	trainer      *train.Trainer
	taken        int
	first, later time.Duration
}

func (s *bareSteps) take(task *Task) error {
	settings := &task.Settings
	if s.trainer == nil {
		s.trainer = train.NewTrainer(task.Backend, models.NewStore(1), task.Model, loss.SparseCategoricalCrossEntropyLogits,
			newOptimizer(settings.Optimizer, 1e-3, *settings.WeightDecay), nil, nil)
	}
	indices := make([]int, settings.Batch)
	for i := range indices {
		indices[i] = (s.taken*len(indices) + i) % task.Data.Train.Len()
	}
	batch := task.Data.Train.Batch(indices, nil)
	for _, value := range slices.Concat(batch.Inputs, batch.Labels) {
		value.MustMaterializeOnDevice(task.Backend, false, 0)
	}
	began := time.Now()
	metrics, err := s.trainer.TrainStep(batch)
	for _, metric := range metrics {
		metric.MustFinalizeAll()
	}
	if s.taken++; s.taken == 1 {
		s.first = time.Since(began)
	} else {
		s.later += time.Since(began)
	}
	return err
}

// BenchmarkTrain times a run beside as many bare steps, in turns. "steps" is the ratio of the steps after the first,
// with their input, probes, log and compiling. "command" also has the start, the evaluations, the checkpoints and the
// report. ESTUNE_BENCH_CIFAR names the data for the last row, which is the recipe for a GPU.
func BenchmarkTrain(b *testing.B) {
	all := []Settings{
		{Model: mlp, Batch: 128, Steps: 4000, FixedBatch: true},
		{Model: mlp, Batch: 128, Steps: 4000},
		{Model: cnn, Batch: 64, Steps: 2000, FixedBatch: true},
		{Model: transformer, Steps: 1000},
	}
	if path := os.Getenv("ESTUNE_BENCH_CIFAR"); path != "" {
		all = append(all, Settings{Model: resnet18, Data: path, Steps: 6000, FixedBatch: true})
	}
	for _, settings := range all {
		b.Run(fmt.Sprintf("%s/fixed=%v", settings.Model, settings.FixedBatch), func(b *testing.B) {
			var bare bareSteps
			var steps, paused time.Duration
			var timed int
			began, left := time.Now(), time.Now()
			observe := func(_ context.Context, m Moment) (err error) {
				entered, total := time.Now(), m.Settings.Steps
				if m.Step > 1 && !Due(m.Step, total, evaluations(m.Task)) {
					steps, timed = steps+entered.Sub(left), timed+1
				}
				for Due(m.Step, total, 20) && bare.taken < m.Step {
					err = cmp.Or(err, bare.take(m.Task))
				}
				left = time.Now()
				paused += left.Sub(entered)
				return err
			}
			if _, err := Train(b.Context(), Options{Settings: settings, Out: b.TempDir(), Observe: observe}); err != nil {
				b.Fatal(err)
			}
			step := bare.later.Seconds() / float64(bare.taken-1)
			b.ReportMetric(step*1e3, "bare-ms")
			b.ReportMetric(steps.Seconds()/float64(timed)/step, "steps")
			b.ReportMetric(float64(time.Since(began)-paused)/float64(bare.first+bare.later), "command")
			b.ReportMetric(0, "ns/op")
		})
	}
}
