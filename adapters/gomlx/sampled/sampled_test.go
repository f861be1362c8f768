package sampled

import (
	"math"
	"reflect"
	"testing"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"gonum.org/v1/gonum/stat"

	"github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/backend"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/sampler"
)

const population, batchSize = 12, 3

func value(i int) float64 { return float64(i*i%7) - 1 }

func gather(indices []int, _ []uint64) train.Batch {
	values := make([]float32, len(indices))
	for j, i := range indices {
		values[j] = float32(value(i))
	}
	return train.Batch{
		Inputs: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(values, len(values), 1)},
		Labels: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(values, len(values), 1)},
	}
}

func samplers(t *testing.T) map[string]*sampler.Sampler {
	uneven := make([]float64, population)
	for i := range uneven {
		uneven[i] = 0.1 + 0.1*float64(i%4)
	}
	all := map[string]*sampler.Sampler{}
	add := func(name string) func(*sampler.Sampler, error) {
		return func(s *sampler.Sampler, err error) {
			if err != nil {
				t.Fatal(err)
			}
			all[name] = s
		}
	}
	for _, kind := range sampler.Kinds() {
		add(string(kind))(sampler.New(kind, population, batchSize, 1))
	}
	add("importance")(sampler.NewImportance(uneven, batchSize, 1))
	add("uneven independent")(sampler.NewIndependent(uneven, 1))
	return all
}

func take(t *testing.T, d *Dataset, count int) (inputs []any) {
	for batch, err := range d.Iter() {
		if err != nil {
			t.Fatal(err)
		}
		if inputs = append(inputs, batch.Inputs[0].Value()); len(inputs) == count {
			break
		}
	}
	return inputs
}

func TestPrefetchingLosesNoBatch(t *testing.T) {
	for name, s := range samplers(t) {
		want := take(t, New(s, gather), 9)
		first := New(samplers(t)[name], gather)
		got := append(take(t, first, 2), take(t, first, 3)...)
		restored := samplers(t)[name]
		if err := restored.Restore(first.State()); err != nil {
			t.Fatal(err)
		}
		if got = append(got, take(t, New(restored, gather), 4)...); !reflect.DeepEqual(got, want) {
			t.Errorf("%s gave %v, want %v", name, got, want)
		}
	}
}

// asker holds the weights nearly still, and asks for one measurement.
type asker struct{ measure chain.Measure }

func (a asker) Spec() chain.Spec {
	return chain.Spec{Name: "asker", Role: chain.StepScheduler, FirstMeasure: a.measure}
}

func (a asker) Step(_ *chain.Input, out *chain.Output) error {
	out.StepSize, out.Measure = chain.Known(1e-6), a.measure
	return nil
}

// The loss of sample i is w·value(i), so its gradient is value(i) wherever w is.
func linearModel(scope *model.Scope, x *graph.Node) *graph.Node {
	return graph.Dot(x, scope.VariableWithValue("w", [][]float32{{1}}).NodeValue(x)).Product()
}

func weightedMean(labels, predictions []*graph.Node) *graph.Node {
	losses := graph.Reshape(predictions[0], -1)
	if len(labels) > 1 {
		losses = graph.Mul(losses, labels[1])
	}
	return graph.ReduceAllMean(losses)
}

// Through the drop-in, the estimates of ‖∇f‖² are unbiased only if the weights and the noise estimate both are.
func TestNoiseThroughTheDropInIsUnbiased(t *testing.T) {
	device, err := backend.Open()
	if err != nil {
		t.Fatal(err)
	}
	var mean float64
	for i := range population {
		mean += value(i) / population
	}
	for source, c := range map[string]struct {
		measure chain.Measure
		parts   int
	}{"probes": {chain.MeasureProbe, 1}, "parts": {0, 2}, "samples": {chain.MeasureNoise, 1}} {
		for name, s := range samplers(t) {
			tuner, _ := chain.New(asker{c.measure})
			trainer := gomlx.NewTrainer(device, model.NewStore(), linearModel, weightedMean, gomlx.Momentum{}, nil, nil, gomlx.Options{Chain: tuner})
			_ = trainer.AccumulateGradients(c.parts)
			var estimates []float64
			for batch, err := range New(s, gather).Iter() {
				if err == nil {
					_, err = trainer.TrainStep(batch)
				}
				if err != nil {
					t.Fatal(err)
				}
				// A probe across the end of an epoch compares batches of two shuffles.
				acrossEpochs := source == "probes" && name == "normal" && tuner.Last().Samples%population == 0
				if noise := tuner.Last().Noise; trainer.Decided() && noise.IsKnown() && !acrossEpochs {
					estimates = append(estimates, noise.FullGradNormSq)
				}
				if tuner.Steps() == 1000 {
					break
				}
			}
			got, deviation := stat.MeanStdDev(estimates, nil)
			if !(math.Abs(got-mean*mean) < 4.5*deviation/math.Sqrt(float64(len(estimates)))) {
				t.Errorf("%s from %s: ‖∇f‖² is estimated as %.3f from %d samples, and is %.3f", name, source, got, len(estimates), mean*mean)
			}
		}
	}
}
