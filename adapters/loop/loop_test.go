package loop_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/loop"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/sampler"
	"github.com/estune/estune/pkg/signals"
)

func TestProbeGivesTheCurvatureAlongTheStep(t *testing.T) {
	p := estest.New(3)
	tu, seen := newTuner(t, options{Chain: recipe.Options{Builtins: []string{"smoothness"}}})
	var d []float64
	var batch estest.Batch
	for _, size := range []int{4, 40000} {
		batch = p.Draw(size)
		loss, _, each := batch.Gradients(p.X)
		grad, _, err := tu.Step(report{Loss: loss, Weights: p.X, Samples: each, GradientAt: func(grad, x []float64) error {
			_, mean, _ := batch.Gradients(x)
			copy(grad, mean)
			return nil
		}})
		must(t, err)
		if d == nil {
			d = times(-0.01, grad)
			p.X = sumOf([][]float64{p.X, d})
		}
	}
	var normSq, onBatch, onAll float64
	for j, x := range d {
		normSq, onAll = normSq+x*x, onAll+x*x*p.Curvatures[j]
	}
	for _, sample := range batch {
		var along float64
		for j, x := range d {
			along += sample[j] * x
		}
		onBatch += along * along / float64(len(batch))
	}
	got := seen.last().Signals.Number(signals.L).Or(0)
	near(t, "L against the batch's own Hessian", got, onBatch/normSq, 1e-9)
	near(t, "L against dᵀHd/‖d‖²", got, onAll/normSq, 0.03)
}

func TestMeasurementsInAMetric(t *testing.T) {
	metric := func(p, grad []float64) { p[0], p[1] = 2, math.Abs(grad[1]) }
	tu, seen := measuring(t, options{Metric: metric}, chain.MeasureNoise|chain.MeasureProbe|chain.MeasureDistance|chain.MeasureWeights)
	_, _, err := tu.Step(report{Weights: []float64{1, 1}, Grad: []float64{6, 8}, BatchSize: 2})
	must(t, err)
	tu.AddSample([]float64{1, 2})
	tu.AddWeighted([]float64{1.5, 3}, 2)
	_, _, err = tu.Step(report{Weights: []float64{2, 4}, GradientAt: func(grad, x []float64) error {
		grad[0], grad[1] = x[0], 2*x[1]
		return nil
	}})
	must(t, err)
	// g = (2, 4), P = (2, 4), d = (1, 3), and the gradients before the update are (6, 8) and (1, 2).
	want := chain.Observation{
		BatchSize: 2, GradNormSq: 20, MetricGradNormSq: chain.Known(4.0/2 + 16.0/4),
		Parts: 2, PartNormSq: chain.Known((1.0/2 + 4.0/4 + 9.0/2 + 36.0/4) / 2),
		DistanceSq: chain.Known(2 + 9*4), WeightNormSq: chain.Known(4*2 + 16*4),
		Probe:     chain.Probe{Curvature: 1 + 2*3, StepNormSq: 2 + 9*4, Cross: chain.Known(6.0/2 + 16.0/4), DifferenceSq: chain.Known(25.0/2 + 36.0/4)},
		Optimizer: chain.Optimizer{Preconditioned: true}, FixedBatch: true,
	}
	if got := seen.last().Observation; !reflect.DeepEqual(got, want) {
		t.Errorf("observed\n%+v\nwant\n%+v", got, want)
	}
}

func TestEverySamplerGivesUnbiasedEstimates(t *testing.T) {
	const size, draws = 2, 30000
	data := noise(rand.New(rand.NewPCG(1, 2)), 6, 3, 1)
	full := times(1.0/6, sumOf(data))
	fullNormSq := full[0]*full[0] + full[1]*full[1] + full[2]*full[2]
	samplers := map[string]func() (*sampler.Sampler, error){
		"importance": func() (*sampler.Sampler, error) { return sampler.NewImportance([]float64{1, 1, 2, 2, 3, 3}, size, 1) },
		"unequal p":  func() (*sampler.Sampler, error) { return sampler.NewIndependent([]float64{.1, .2, .2, .3, .4, .8}, 1) },
	}
	for _, kind := range sampler.Kinds() {
		samplers[string(kind)] = func() (*sampler.Sampler, error) { return sampler.New(kind, len(data), size, 1) }
	}
	for name, newSampler := range samplers {
		s, err := newSampler()
		must(t, err)
		tu, _ := loop.New(options{Chain: recipe.Options{Builtins: []string{}}})
		mean := make([]float64, 3)
		var estimate float64
		var draw sampler.Batch
		for i := range draws {
			s.Draw(&draw)
			r := report{Weights: full, Draw: &draw}
			for j, index := range draw.Indices {
				if i%2 == 0 {
					tu.AddDrawn(data[index], &draw, j)
				} else {
					r.Samples = append(r.Samples, data[index])
				}
			}
			grad, _, err := tu.Step(r)
			must(t, err)
			mean, estimate = sumOf([][]float64{mean, times(1.0/draws, grad)}), estimate+tu.Chain().Last().Noise.FullGradNormSq/draws
		}
		nearAll(t, name+": the mean gradient", mean, full, 0.05)
		near(t, name+": G", estimate, fullNormSq, 0.05)
	}
}

type sampleReader struct {
	asker
	got [][]float64
}

func (s *sampleReader) Step(in *chain.Input, out *chain.Output) error {
	s.got = nil
	for _, grad := range in.Observation.SampleGrads {
		s.got = append(s.got, slices.Clone(grad))
	}
	return s.asker.Step(in, out)
}

func TestSampleGradsOnRequest(t *testing.T) {
	reader, seen := &sampleReader{asker: asker(chain.MeasureSampleGrads)}, &recorder{}
	tu, err := loop.New(loop.Options[float32]{Chain: recipe.Options{Builtins: []string{}, Extra: []chain.Plugin{reader, seen}}})
	must(t, err)
	buffer := []float32{2, 4}
	tu.AddSample(buffer)
	buffer[0] = 6
	_, _, err = tu.Step(loop.Report[float32]{Weights: buffer, Samples: [][]float32{buffer}, LossScale: 2})
	if want := [][]float64{{1, 2}, {3, 2}}; err != nil || !reflect.DeepEqual(reader.got, want) {
		t.Errorf("the plugin got %v, %v", reader.got, err)
	}
	for range 2 {
		tu.AddMean(buffer, 8)
		_, _, err = tu.Step(loop.Report[float32]{Weights: buffer})
		must(t, err)
	}
	if said := seen.messages(chain.EventUnavailable); reader.got != nil || len(said) != 1 {
		t.Errorf("from micro-batches the plugin got %v, and the log %q", reader.got, said)
	}
}

func TestMistakesAreNamedAndChangeNothing(t *testing.T) {
	clean, tr := newTrainer(t, standard()), newTrainer(t, standard())
	x := make([]float64, 5)
	failing := func([]float64, []float64) error { return errors.New("out of memory") }
	for want, mistake := range map[string]func() report{
		"no Weights":         func() report { return report{Grad: x, BatchSize: 1} },
		"were 5 at the":      func() report { return report{Weights: x[:2], Grad: x[:2], BatchSize: 1} },
		"has no gradient":    func() report { return report{Weights: x} },
		"2 values for 5":     func() report { return report{Weights: x, Grad: x[:2], BatchSize: 1} },
		"batch_size is 0":    func() report { return report{Weights: x, Grad: x} },
		"loss scale is -1":   func() report { return report{Weights: x, Grad: x, BatchSize: 1, LossScale: -1} },
		"2 values where 5":   func() report { tr.tuner.AddSample(x); tr.tuner.AddSample(x[:2]); return report{Weights: x} },
		"have -3 samples":    func() report { tr.tuner.AddMean(x, -3); tr.tuner.AddSample(x); return report{Weights: x} },
		"give either":        func() report { tr.tuner.AddSample(x); return report{Weights: x, Grad: x} },
		"but 4 samples":      func() report { tr.tuner.AddSum(x, 4); return report{Weights: x, BatchSize: 8} },
		"squared norm is -1": func() report { tr.tuner.AddNormSq(-1, 1); return report{Weights: x, Grad: x} },
		"probing: out of":    func() report { return report{Weights: x, Grad: x, BatchSize: 1, GradientAt: failing} },
	} {
		for tr.tuner.Chain().Steps() == 0 || !tr.tuner.Chain().Measure().Has(chain.MeasureProbe) {
			clean.step(t)
			tr.step(t)
		}
		if _, _, err := tr.tuner.Step(mistake()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
		if got, want := tr.step(t), clean.step(t); got != want {
			t.Fatalf("after the mistake the decision is %+v, want %+v", got, want)
		}
	}
}

func TestStepDoesNotAllocate(t *testing.T) {
	tu, err := loop.New(options{BatchSize: 8, Chain: recipe.Options{Mode: recipe.Monitor}})
	must(t, err)
	rows := noise(rand.New(rand.NewPCG(1, 2)), 8, 100, 1)
	r := report{Loss: 1, Weights: rows[0], OwnStepSize: chain.Known(0.1), GradientAt: func([]float64, []float64) error { return nil }}
	if n := testing.AllocsPerRun(500, func() {
		for _, row := range rows {
			tu.AddSample(row)
		}
		_, _, err = tu.Step(r)
	}); n != 0 || err != nil {
		t.Errorf("a step allocates %v times; %v", n, err)
	}
}
