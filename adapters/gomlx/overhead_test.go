package gomlx_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/gomlx/compute/support"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/pkg/chain"
)

type stepper interface {
	TrainStep(train.Batch) ([]*tensors.Tensor, error)
}

// clock adds up the steps that it times.
type clock struct {
	wall, cpu time.Duration
	steps     int
}

func (c *clock) add(other clock) {
	c.wall, c.cpu, c.steps = c.wall+other.wall, c.cpu+other.cpu, c.steps+other.steps
}

// over is the ratio of two clocks' mean steps.
func (c clock) over(base clock) (wall, cpu float64) {
	steps := float64(base.steps) / float64(c.steps)
	return steps * float64(c.wall) / float64(base.wall), steps * float64(c.cpu) / float64(base.cpu)
}

func timeStep(b *testing.B, trainer stepper, batch train.Batch) clock {
	began, cpu := time.Now(), support.CPUTime()
	metrics, err := trainer.TrainStep(batch)
	check(b, err)
	for _, m := range metrics {
		m.MaterializeLocal()
		check(b, m.FinalizeAll())
	}
	return clock{time.Since(began), support.CPUTime() - cpu, 1}
}

func pictures(b *testing.B, size int) func(step int) train.Batch {
	set, err := data.FashionSample()
	check(b, err)
	return func(step int) train.Batch {
		random, indices := rand.New(rand.NewPCG(uint64(step), 0)), make([]int, size)
		for i := range indices {
			indices[i] = random.IntN(set.Train.Len())
		}
		return set.Train.Batch(indices, nil)
	}
}

func tunedOptimizer(name string) optimizer.Interface {
	switch name {
	case "sgd":
		return sgd().WithDecay(false).WithLearningRate(0.05)
	case "momentum":
		return estune.Momentum{LearningRate: 0.01, Beta: 0.9, WeightDecay: 5e-4}
	}
	return optimizer.Adam().WeightDecay(0.01).Done()
}

// BenchmarkOverhead takes turns between plain gomlx and the default chain, on the same batches. The batch is held
// fixed, as growth would save estune updates. Each figure is a ratio to plain gomlx: "run" over the whole run with
// probes and compiling, and "step" and "probe" over the steps without and with a probe.
func BenchmarkOverhead(b *testing.B) {
	for _, c := range []struct {
		name, optimizer string
		model           models.Fn
		batch, steps    int
	}{
		{"mlp", "sgd", models.MLP(10, 256), 128, 2000},
		{"mlp", "momentum", models.MLP(10, 256), 128, 2000},
		{"mlp", "adamw", models.MLP(10, 256), 128, 2000},
		{"cnn", "adamw", models.CNN(10, 8), 64, 2000},
		{"quarter-resnet18", "momentum", models.ResNet18(10, 16), 32, 150},
		{"resnet18", "momentum", models.ResNet18(100, 64), 128, 12},
	} {
		b.Run(c.name+"-"+c.optimizer, func(b *testing.B) {
			batches := pictures(b, c.batch)
			var plain, plainSteady, whole, unprobed, probed clock
			for b.Loop() {
				lossFn := loss.SparseCategoricalCrossEntropyLogits
				base := train.NewTrainer(backend, models.NewStore(1), c.model, lossFn, tunedOptimizer(c.optimizer), nil, nil)
				tuned := estune.NewTrainer(backend, models.NewStore(1), c.model, lossFn, tunedOptimizer(c.optimizer), nil, nil,
					estune.Options{Budget: int64(c.steps * c.batch), FixedBatch: true})
				for i := range c.steps {
					kind := &unprobed
					if tuned.Chain().Measure().Has(chain.MeasureProbe) {
						kind = &probed
					}
					first, second := timeStep(b, base, batches(i)), timeStep(b, tuned, batches(i))
					plain.add(first)
					whole.add(second)
					if i > 2 {
						plainSteady.add(first)
						kind.add(second)
					}
				}
			}
			b.ReportMetric(plainSteady.wall.Seconds()*1e3/float64(plainSteady.steps), "plain-ms")
			b.ReportMetric(100*float64(probed.steps)/float64(whole.steps), "%probed")
			for name, pair := range map[string][2]clock{"run": {whole, plain}, "step": {unprobed, plainSteady}, "probe": {probed, plainSteady}} {
				if pair[0].steps > 0 {
					wall, cpu := pair[0].over(pair[1])
					b.ReportMetric(wall, name)
					b.ReportMetric(cpu, name+"-cpu")
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
