package gomlx_test

import (
	"iter"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/pkg/chain"
)

// reference is an optimizer written out by hand: it returns the direction of the update, and the metric.
type reference func(step int, x, g []float64) (direction, p []float64)

func byEntry(entry func(j int, step, x, g float64) (direction, p float64)) reference {
	return func(step int, x, g []float64) (direction, p []float64) {
		direction, p = make([]float64, features), make([]float64, features)
		for j := range g {
			direction[j], p[j] = entry(j, float64(step+1), x[j], g[j])
		}
		return direction, p
	}
}

func TestMeasurementsAndUpdatesMatchTheirFormulas(t *testing.T) {
	var m, v [features]float64
	adam := func() *optimizer.AdamConfig { return optimizer.Adam().Betas(0.8, 0.9).Epsilon(0.01).Scope("Own") }
	adamForm := chain.Optimizer{Momentum: 0.8, Dampening: 0.8, Preconditioned: true}
	for name, c := range map[string]struct {
		opt   optimizer.Interface
		form  chain.Optimizer
		entry func(j int, step, x, g float64) (direction, p float64)
	}{
		"sgd": {sgd(), chain.Optimizer{}, func(_ int, _, _, g float64) (float64, float64) { return g, 1 }},
		"momentum": {estune.Momentum{Beta: 0.9, WeightDecay: 0.1}, chain.Optimizer{Momentum: 0.9}, func(j int, _, x, g float64) (float64, float64) {
			m[j] = 0.9*m[j] + g + 0.1*x
			return m[j], 1
		}},
		"nesterov": {&estune.Momentum{Beta: 0.9, Nesterov: true}, chain.Optimizer{Momentum: 0.9, Nesterov: true}, func(j int, _, _, g float64) (float64, float64) {
			m[j] = 0.9*m[j] + g
			return g + 0.9*m[j], 1
		}},
		"adamw": {adam().WeightDecay(0.1).Done(), adamForm, func(j int, step, x, g float64) (float64, float64) {
			m[j], v[j] = 0.8*m[j]+0.2*g, 0.9*v[j]+0.1*g*g
			p := math.Sqrt(v[j]/(1-math.Pow(0.9, step))) + 0.01
			return m[j]/(1-math.Pow(0.8, step))/p + 0.1*x, p
		}},
		"adamax": {adam().Adamax().Done(), adamForm, func(j int, step, _, g float64) (float64, float64) {
			m[j], v[j] = 0.8*m[j]+0.2*g, max(0.9*v[j], math.Abs(g))
			return m[j] / (1 - math.Pow(0.8, step)) / (v[j] + 0.01), v[j] + 0.01
		}},
		"rmsprop": {optimizer.RMSProp().Done(), chain.Optimizer{Preconditioned: true}, func(j int, step, _, g float64) (float64, float64) {
			v[j] = 0.999*v[j] + 0.001*g*g
			p := math.Sqrt(v[j]/(1-math.Pow(0.999, step))) + 1e-7
			return g / p, p
		}},
	} {
		for _, parts := range [][]int{{12}, {128, 128, 80}, {5, 1}} {
			t.Run(name, func(t *testing.T) {
				m, v = [features]float64{}, [features]float64{}
				followByHand(t, c.opt, c.form, byEntry(c.entry), parts)
			})
		}
	}
}

func followByHand(t *testing.T, opt optimizer.Interface, form chain.Optimizer, update reference, parts []int) {
	const rate = 0.02
	options, seen := recorded(t, fixedStep(rate), asking(allSums|chain.MeasureNoise|chain.MeasureSampleGrads))
	trainer := newTrainer(linear, opt, options)
	check(t, trainer.AccumulateGradients(len(parts)))
	size := 0
	for _, part := range parts {
		size += part
	}
	x := start()
	var before, lastGradient []float64
	for k := range 4 {
		all, from := draw(uint64(k), size), 0
		var pieces []rows
		for _, part := range parts {
			pieces, from = append(pieces, all.slice(from, from+part)), from+part
			step(t, trainer, pieces[len(pieces)-1])
		}
		g := all.gradient(x)
		direction, p := update(k, x, g)
		metric := func(a, b []float64, power float64) (sum float64) {
			for j := range a {
				sum += a[j] * b[j] * math.Pow(p[j], power)
			}
			return sum
		}
		o := seen.seen[k]
		if o.Optimizer != form || o.BatchSize != size {
			t.Errorf("the observation has the optimizer %+v and %d samples", o.Optimizer, o.BatchSize)
		}
		var meanLoss, partNormSq float64
		for i := range size {
			meanLoss += math.Pow(inner(all.x[i], x)-all.y[i], 2) / float64(size)
			if miss := combine(seen.sampleGrads[k][i], -1, all.slice(i, i+1).gradient(x)); inner(miss, miss) > 1e-20 {
				t.Errorf("the gradient of sample %d is off by %v", i, miss)
			}
			if len(parts) == 1 {
				pieces = append(pieces[:i], all.slice(i, i+1))
			}
		}
		for _, piece := range pieces {
			partNormSq += metric(piece.gradient(x), piece.gradient(x), -1) * float64(len(piece.y)) / float64(size)
		}
		moved := combine(x, -1, start())
		got := []float64{o.Loss, o.GradNormSq, o.SecondMoment().Or(0), o.DistanceSq.Or(-1), o.WeightNormSq.Or(0), float64(o.Parts), o.PartNormSq.Or(0)}
		want := []float64{meanLoss, inner(g, g), metric(g, g, -1), metric(moved, moved, 1), metric(x, x, 1), float64(len(pieces)), partNormSq}
		if k > 0 {
			d, earlier := combine(x, -1, before), all.gradient(before)
			difference := combine(lastGradient, -1, earlier)
			got = append(got, o.Probe.Curvature, o.Probe.StepNormSq, o.Probe.Cross.Or(0), o.Probe.DifferenceSq.Or(0))
			// The curvature is dᵀHd for the batch's Hessian, which is 2·mean(aaᵀ).
			var curvature float64
			for _, a := range all.x {
				curvature += 2 * math.Pow(inner(a, d), 2) / float64(size)
			}
			want = append(want, curvature, metric(d, d, 1), metric(lastGradient, earlier, -1), metric(difference, difference, -1))
		}
		names := []string{"loss", "‖g‖²", "metric", "distance", "weights", "parts", "parts' norm", "curvature", "step", "cross", "difference"}
		for i := range want {
			near(t, names[i], got[i], want[i], 1e-9)
		}
		before, lastGradient, x = x, g, combine(x, -rate, direction)
		wantWeights(t, trainer.Store(), x)
	}
}

func TestOnlyWhatIsAskedIsMeasured(t *testing.T) {
	options, seen := recorded(t, fixedStep(0.01))
	run(t, newTrainer(linear, optimizer.Adam().Done(), options), stream{}, 3)
	if o := seen.seen[2]; o.MetricGradNormSq != (chain.Value{}) || o.DistanceSq != (chain.Value{}) || o.Probe != (chain.Probe{}) || o.Parts != 0 {
		t.Errorf("the observation is %+v", o)
	}
}

func TestProbeKeepsTheDropoutMask(t *testing.T) {
	// After so short a step, another mask would show as a huge curvature.
	options, seen := recorded(t, fixedStep(1e-7), asking(chain.MeasureProbe))
	run(t, newTrainer(network, sgd(), options), stream{}, 4)
	for _, o := range seen.seen[1:] {
		if curvature := o.Probe.Curvature / o.Probe.StepNormSq; !(math.Abs(curvature) < 100) {
			t.Errorf("the curvature is %g", curvature)
		}
	}
}

func meanNoise(samples []chain.NoiseSample) (noise, full float64) {
	known := slices.DeleteFunc(slices.Clone(samples), func(s chain.NoiseSample) bool { return !s.IsKnown() })
	for _, s := range known {
		noise, full = noise+s.Noise/float64(len(known)), full+s.FullGradNormSq/float64(len(known))
	}
	return noise, full
}

// acrossBatches measures size·E‖g − ∇f‖² and ‖∇f‖² from whole gradients at the store's weights.
func acrossBatches(store *model.Store, modelFn func(*model.Scope, *graph.Node) *graph.Node, size, batches int) (noise, full float64) {
	exec := model.MustNewExec(backend, store, func(scope *model.Scope, x, y *graph.Node) *graph.Node {
		scope.SetTraining(x.Graph(), true)
		total := loss.MeanSquaredError([]*graph.Node{y}, []*graph.Node{modelFn(scope, x)})
		var flat []*graph.Node
		for v := range scope.IterVariables() {
			if v.Trainable {
				flat = append(flat, graph.Reshape(autodiff.Gradient(total, v.NodeValue(x))[0], -1))
			}
		}
		return graph.Concatenate(flat, 0)
	})
	var mean []float64
	var second float64
	for i := range batches {
		batch := draw(uint64(1e6+i), size).batch()
		g := exec.MustCall(batch.Inputs[0], batch.Labels[0])[0].Value().([]float64)
		if mean == nil {
			mean = make([]float64, len(g))
		}
		mean, second = combine(mean, 1/float64(batches), g), second+inner(g, g)/float64(batches)
	}
	return float64(size) * (second - inner(mean, mean)), inner(mean, mean)
}

func normalised(scope *model.Scope, x *graph.Node) *graph.Node {
	hidden := models.BatchNorm(scope.In("norm"), layers.NewDense(scope.In("hidden"), x, 8).WithBias(false).Done())
	return layers.NewDense(scope.In("out"), graph.Tanh(hidden), 1).WithBias(true).Done()
}

func floored(scope *model.Scope, x *graph.Node) *graph.Node {
	return graph.Max(linear(scope, x), scope.VariableWithValue("floor", -1.0).NodeValue(x))
}

func TestNoiseAgreesWithThatAcrossBatches(t *testing.T) {
	for name, c := range map[string]struct {
		model             func(*model.Scope, *graph.Node) *graph.Node
		parts, wantEvents int
	}{
		"samples":       {linear, 1, 0},
		"micro-batches": {linear, 8, 0},
		"batch norm":    {normalised, 1, 1},
		"no rule":       {floored, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			measure := chain.MeasureNoise
			if c.wantEvents > 0 {
				measure |= chain.MeasureProbe // As esfit asks, once it has got no norms.
			}
			options, seen := recorded(t, fixedStep(0), asking(measure))
			trainer := newTrainer(c.model, sgd(), options)
			check(t, trainer.AccumulateGradients(c.parts))
			run(t, trainer, stream{size: func(int) int { return 64 / c.parts }}, 1500)
			noise, full := meanNoise(seen.noise)
			wantNoise, wantFull := acrossBatches(trainer.Store(), c.model, 64, 3000)
			t.Logf("noise %.4g against %.4g, G %.4g against %.4g", noise, wantNoise, full, wantFull)
			near(t, "the noise", noise, wantNoise, 0.15)
			near(t, "G", full, wantFull, 0.15)
			if n := seen.count(chain.EventUnavailable); n != c.wantEvents {
				t.Errorf("the events are %v", seen.events)
			}
			if i := slices.IndexFunc(seen.noise[1:], func(s chain.NoiseSample) bool { return !s.IsKnown() }); i >= 0 {
				t.Errorf("step %d has no noise sample", i+1)
			}
		})
	}
}

func TestSampleGradientsAreRefusedOnceUnderBatchNorm(t *testing.T) {
	options, seen := recorded(t, fixedStep(0.01), asking(chain.MeasureSampleGrads))
	run(t, newTrainer(normalised, sgd(), options), stream{}, 5)
	if seen.count(chain.EventUnavailable) != 1 || seen.sampleGrads[4] != nil {
		t.Errorf("the events are %v, and the gradients %v", seen.events, seen.sampleGrads[4])
	}
}

// poisson draws each of its rows with its own probability, pads the batch, and puts the weights in the labels.
type poisson struct {
	rows
	p []float64
}

func (poisson) Name() string { return "poisson" }

func (s poisson) Iter() iter.Seq2[train.Batch, error] {
	random, n := rand.New(rand.NewPCG(5, 5)), len(s.p)
	return func(yield func(train.Batch, error) bool) {
		for {
			var drawn rows
			stated, weights := &estune.Draw{Size: 2, Inclusion: []float64{}}, make([]float64, n)
			for i, p := range s.p {
				if random.Float64() < p {
					weights[len(drawn.y)] = 1 / p
					drawn.x, drawn.y, stated.Inclusion = append(drawn.x, s.x[i]), append(drawn.y, s.y[i]), append(stated.Inclusion, p)
				}
			}
			batch := train.Batch{}
			if len(drawn.y) > 0 {
				batch = rows{append(drawn.x, s.x[len(drawn.y):]...), append(drawn.y, s.y[len(drawn.y):]...)}.batch()
				batch.Labels = append(batch.Labels, tensors.FromFlatDataAndDimensions(weights, n, 1))
			}
			batch.Spec = stated
			if !yield(batch, nil) {
				return
			}
		}
	}
}

func TestIndependentSamplingHasItsOwnVariance(t *testing.T) {
	data := poisson{draw(1, 5), []float64{0.2, 0.7, 0.3, 0.5, 0.3}}
	var variance float64
	for i, p := range data.p {
		g := data.slice(i, i+1).gradient(start())
		variance += (1 - p) / p * inner(g, g) / 25
	}
	weighted := func(labels, predictions []*graph.Node) *graph.Node {
		return graph.Mul(labels[1], graph.Square(graph.Sub(labels[0], predictions[0])))
	}
	for measure, tolerance := range map[chain.Measure]float64{chain.MeasureNoise: 0.04, chain.MeasureProbe: 0.1} {
		options, seen := recorded(t, fixedStep(0), asking(measure))
		run(t, estune.NewTrainer(backend, newStore(), linear, weighted, sgd(), nil, nil, options), data, 3000)
		if len(seen.seen) < 3100 {
			t.Errorf("%d updates were made, which leaves out the empty batches", len(seen.seen))
		}
		noise, full := meanNoise(seen.noise)
		near(t, "the variance", noise/2, variance, tolerance)
		near(t, "G", full, inner(data.gradient(start()), data.gradient(start())), 0.08)
	}
}

func TestPopulationIsReportedWhereItApplies(t *testing.T) {
	for _, c := range []struct {
		independent bool
		measure     chain.Measure
		want        int
	}{{false, chain.MeasureProbe, 50}, {false, chain.MeasureNoise, 50}, {true, chain.MeasureProbe, 0}, {true, chain.MeasureNoise, 50}} {
		options, seen := recorded(t, fixedStep(0.01), asking(c.measure))
		batch := draw(1, 8).batch()
		batch.Spec = &estune.Draw{Population: 50, Independent: c.independent}
		_, err := newTrainer(linear, sgd(), options).TrainStep(batch)
		check(t, err)
		if got := seen.seen[0].Population; got != c.want {
			t.Errorf("%+v: the population is %d", c, got)
		}
	}
}
