package gomlx_test

import (
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"gonum.org/v1/gonum/stat"

	estune "github.com/estune/estune/adapters/gomlx"
	chosen "github.com/estune/estune/adapters/gomlx/backend"
	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/pkg/chain"
)

type stepper interface {
	TrainStep(train.Batch) ([]*tensors.Tensor, error)
}

// clock adds up the steps that it times.
type clock struct {
	wall  time.Duration
	steps int
}

func (c *clock) add(other clock) {
	c.wall, c.steps = c.wall+other.wall, c.steps+other.steps
}

// milliseconds is the mean step.
func (c clock) milliseconds() float64 { return c.wall.Seconds() * 1e3 / float64(c.steps) }

func timeStep(b *testing.B, trainer stepper, batch train.Batch) clock {
	began := time.Now()
	metrics, err := trainer.TrainStep(batch)
	check(b, err)
	for _, m := range metrics {
		m.MaterializeLocal()
		check(b, m.FinalizeAll())
	}
	return clock{time.Since(began), 1}
}

func (w workload) batches(b *testing.B) func(step int) train.Batch {
	source := data.SampleImages
	if w.name == "transformer" {
		source = data.SampleText
	}
	set, err := data.Open(b.Context(), source, io.Discard)
	check(b, err)
	return func(step int) train.Batch {
		random, indices := rand.New(rand.NewPCG(uint64(step), 0)), make([]int, w.batch)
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

// workload is a training run, of which the steps are timed.
type workload struct {
	name, optimizer string
	model           models.Fn
	batch, steps    int
}

func (w workload) String() string { return w.name + "-" + w.optimizer }

func (w workload) plain(on compute.Backend) *train.Trainer {
	return train.NewTrainer(on, models.NewStore(1), w.model, loss.SparseCategoricalCrossEntropyLogits, tunedOptimizer(w.optimizer), nil, nil)
}

// tuned holds the batch fixed, as growth would save it updates.
func (w workload) tuned(on compute.Backend, options estune.Options) *estune.Trainer {
	options.Budget, options.FixedBatch = int64(w.steps*w.batch), true
	return estune.NewTrainer(on, models.NewStore(1), w.model, loss.SparseCategoricalCrossEntropyLogits, tunedOptimizer(w.optimizer), nil, nil, options)
}

// race takes turns between plain gomlx and the chain, on the same batches. Each figure is a ratio to plain gomlx: "run"
// over the whole run with probes and compiling, "probe" over the steps with a probe, "measured" over those with another
// measurement, and "step" over the rest.
func (w workload) race(b *testing.B, newChain func() *chain.Chain) {
	on, err := chosen.Open()
	check(b, err)
	defer on.Finalize()
	batches := w.batches(b)
	var plain, plainSteady, whole, ordinary, measured, probed clock
	for b.Loop() {
		base, tuned := w.plain(on), w.tuned(on, estune.Options{Chain: newChain()})
		for i := range w.steps {
			kind := &ordinary
			if asked := tuned.Chain().Measure(); asked.Has(chain.MeasureProbe) {
				kind = &probed
			} else if asked != 0 {
				kind = &measured
			}
			var times [2]clock
			for turn := range times {
				which := (i + turn + 1) % 2
				times[which] = timeStep(b, [2]stepper{base, tuned}[which], batches(i))
			}
			plain.add(times[0])
			whole.add(times[1])
			if i > 2 {
				plainSteady.add(times[0])
				kind.add(times[1])
			}
		}
	}
	b.ReportMetric(plainSteady.milliseconds(), "plain-ms")
	b.ReportMetric(100*float64(probed.steps)/float64(whole.steps), "%probed")
	for name, pair := range map[string][2]clock{"run": {whole, plain}, "step": {ordinary, plainSteady}, "measured": {measured, plainSteady}, "probe": {probed, plainSteady}} {
		if pair[0].steps > 0 {
			b.ReportMetric(pair[0].milliseconds()/pair[1].milliseconds(), name)
		}
	}
	b.ReportMetric(0, "ns/op")
}

func defaultChain() *chain.Chain { return nil }

// BenchmarkOverhead times the default chain on small models, over whole runs.
func BenchmarkOverhead(b *testing.B) {
	for _, w := range []workload{
		{"mlp", "momentum", models.MLP(10, 256), 128, 2000},
		{"mlp", "adamw", models.MLP(10, 256), 128, 2000},
		{"cnn", "adamw", models.CNN(10, 8), 64, 2000},
	} {
		b.Run(w.String(), func(b *testing.B) { w.race(b, defaultChain) })
	}
}

// BenchmarkNarrow times the shortest runs that should cost next to nothing: 1,000 steps of a little over 10 ms. The ResNet
// has many small tensors, the MLP few passes over large ones, and the transformer the most to compile for per-sample norms.
func BenchmarkNarrow(b *testing.B) {
	for _, w := range []workload{
		{"resnet18", "momentum", models.ResNet18(100, 8), 16, 1000},
		{"mlp", "adamw", models.MLP(10, 512, 512), 256, 1000},
		{"transformer", "adamw", models.Transformer(128, 64, 2, 4), 16, 1000},
	} {
		b.Run(w.String(), func(b *testing.B) { w.race(b, defaultChain) })
	}
}

// BenchmarkWhole times ResNet-18 on a GPU, for a little longer than it takes to follow plans.
func BenchmarkWhole(b *testing.B) {
	if backend.String() == "go" {
		b.Skip("set GOMLX_BACKEND=xla:cuda")
	}
	workload{"resnet18", "momentum", models.ResNet18(100, 64), 128, 6000}.race(b, defaultChain)
}

// BenchmarkResNet times ResNet-18, of which a whole run would take hours. A run with a share s of probes costs
// (1 − s)·step + s·probe.
func BenchmarkResNet(b *testing.B) {
	workload{"resnet18", "momentum", models.ResNet18(100, 64), 128, 12}.race(b, func() *chain.Chain {
		options, _ := recorded(b, fixedStep(0.01), plugin{chain.Spec{Name: "asking", Role: chain.Monitor}, func(in *chain.Input, out *chain.Output) {
			if out.Measure = chain.MeasureDistance; in.Step%5 == 0 {
				out.Measure |= chain.MeasureProbe
			}
		}})
		return options.Chain
	})
}

// BenchmarkNoise times per-sample norms on every step. "noise-error" is the spread of one step's estimate over its mean,
// at fixed weights.
func BenchmarkNoise(b *testing.B) {
	for _, w := range []workload{
		{"mlp", "sgd", models.MLP(10, 256), 128, 300},
		{"mlp", "adamw", models.MLP(10, 256), 128, 300},
		{"cnn", "sgd", models.CNN(10, 16), 128, 100},
	} {
		b.Run(w.String(), func(b *testing.B) {
			var seen *record
			w.race(b, func() *chain.Chain {
				var options estune.Options
				options, seen = recorded(b, fixedStep(0), asking(chain.MeasureNoise))
				return options.Chain
			})
			var noise []float64
			for _, sample := range seen.noise[w.steps/2:] {
				noise = append(noise, sample.Noise)
			}
			mean, deviation := stat.MeanStdDev(noise, nil)
			b.ReportMetric(deviation/mean, "noise-error")
		})
	}
}
