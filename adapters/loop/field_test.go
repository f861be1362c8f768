package loop_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/reduce"
	"github.com/estune/estune/pkg/signals"
)

// These are faults that users of similar tools have met.

func TestEveryWayOfReportingAgrees(t *testing.T) {
	inEights := func(add func(tu *tuner, sum []float64)) func(*tuner, *report) {
		return func(tu *tuner, r *report) {
			for part := range slices.Chunk(r.Samples, 8) {
				add(tu, sumOf(part))
			}
			r.Samples = nil
		}
	}
	for name, hand := range map[string]func(*tuner, *report){
		"at once": func(*tuner, *report) {},
		"one by one": func(tu *tuner, r *report) {
			for ; len(r.Samples) > 0; r.Samples = r.Samples[1:] {
				tu.AddSample(r.Samples[0])
			}
		},
		"means": inEights(func(tu *tuner, sum []float64) { tu.AddMean(times(1.0/8, sum), 8) }),
		"sums":  inEights(func(tu *tuner, sum []float64) { tu.AddSum(sum, 8) }),
		"norms": func(tu *tuner, r *report) {
			r.Grad = times(1.0/64, sumOf(r.Samples))
			inEights(func(tu *tuner, sum []float64) { tu.AddNormSq(reduce.GradNormSq(sum, nil)/64, 8) })(tu, r)
		},
	} {
		const steps, width = 300, 20
		rng := rand.New(rand.NewPCG(1, 2))
		tu, seen := measuring(t, options{}, chain.MeasureNoise)
		var spread, signal float64
		for range steps {
			rows := noise(rng, 64, width, 0.5)
			r := report{Weights: rows[0], Samples: rows}
			hand(tu, &r)
			grad, _, err := tu.Step(r)
			must(t, err)
			nearAll(t, name+": the mean", grad, times(1.0/64, sumOf(rows)), 1e-11)
			spread, signal = spread+seen.last().Noise.Noise/steps, signal+seen.last().Noise.FullGradNormSq/steps
		}
		near(t, name+": tr Σ", spread, width, 0.03)
		near(t, name+": G", signal, width*0.25, 0.03)
	}
}

func TestScalingTheLossChangesOnlyUnits(t *testing.T) {
	plain, scaled := newTrainer(t, standard()).run(t), newTrainer(t, standard())
	scaled.factor = 1000
	scaled.run(t).wantConverged(t)
	if miss := math.Sqrt(reduce.DistanceSq(scaled.X, plain.X, nil) / reduce.GradNormSq(plain.X, nil)); !(miss < 1e-4) {
		t.Errorf("the weights differ by %g of their norm", miss)
	}
	near(t, "the step", 1000*scaled.steps[100].Decision.StepSize, plain.steps[100].Decision.StepSize, 1e-6)
	for signal, unit := range map[chain.Number]float64{signals.A: 1e3, signals.B: 1, signals.C: 1e6, signals.NoiseScale: 1, signals.L: 1e3} {
		near(t, signal.Name(), scaled.steps[250].Signals.Number(signal).Or(-1), unit*plain.steps[250].Signals.Number(signal).Or(-2), 1e-6)
	}
}

func TestAccumulationChangesInMidRun(t *testing.T) {
	tr := newTrainer(t, options{BatchSize: 16})
	var mean []float64
	tr.hand = func(tr *trainer, r *report) {
		parts := 2 + 2*(len(tr.steps)/10)
		_, mean, r.Samples = tr.Draw(8 * parts).Gradients(tr.X)
		for part := range slices.Chunk(r.Samples, 8) {
			tr.tuner.AddMean(times(1.0/8, sumOf(part)), 8)
		}
		r.Samples, r.GradientAt = nil, nil
	}
	for range 20 {
		before := slices.Clone(tr.X)
		d := tr.step(t)
		nearAll(t, "a weight", tr.X, sumOf([][]float64{before, times(-d.StepSize, mean)}), 1e-12)
	}
}

func TestPureNoise(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	tu, seen := newTuner(t, options{BatchSize: 8, Budget: 40000})
	var sum, sumSq float64
	for !tu.Done() {
		_, d, err := tu.Step(report{Loss: 1 + rng.Float64()/10, Weights: []float64{1, 1, 1}, Samples: noise(rng, tu.BatchSize(), 3, 0)})
		if must(t, err); d.BatchSize > 16*8 {
			t.Fatalf("the batch grew to %d", d.BatchSize)
		}
		g := seen.last().Noise.FullGradNormSq
		sum, sumSq = sum+g, sumSq+g*g
	}
	if z := sum / math.Sqrt(sumSq); !(math.Abs(z) < 3) {
		t.Errorf("G is %v standard errors from 0", z)
	}
}

func TestUnequalMicroBatchesAndALastBatchOfOne(t *testing.T) {
	const steps, width = 200, 30
	rng := rand.New(rand.NewPCG(1, 2))
	tu, seen := measuring(t, options{BatchSize: 336}, chain.MeasureNoise)
	var spread float64
	for range steps {
		rows := noise(rng, 336, width, 1)
		for part := range slices.Chunk(rows, 128) {
			tu.AddMean(times(1/float64(len(part)), sumOf(part)), len(part))
		}
		tu.AddSum(nil, 0)
		grad, _, err := tu.Step(report{Weights: rows[0]})
		must(t, err)
		nearAll(t, "the mean", grad, times(1.0/336, sumOf(rows)), 1e-12)
		spread += seen.last().Noise.Noise / steps
	}
	near(t, "tr Σ", spread, width, 0.04)

	one := noise(rng, 1, width, 1)
	grad, d, err := tu.Step(report{Weights: one[0], Samples: one})
	if err != nil || !slices.Equal(grad, one[0]) || d.Skip || seen.last().Noise.IsKnown() || tu.BatchSize() != 336 || len(seen.events) > 0 {
		t.Errorf("a batch of one gave %+v, %v and the events %v", d, err, seen.events)
	}
}

func TestOneWorkerOrFour(t *testing.T) {
	one, four := newTrainer(t, standard()), newTrainer(t, standard())
	one.hand = func(_ *trainer, r *report) {
		for _, grad := range r.Samples[:len(r.Samples)/4] {
			clear(grad) // The first worker has nothing to say.
		}
	}
	four.hand = func(tr *trainer, r *report) {
		one.hand(tr, r)
		for share := range slices.Chunk(r.Samples, len(r.Samples)/4) {
			tr.tuner.AddSamples(share, nil)
		}
		r.Samples = nil
	}
	for !one.tuner.Done() {
		a, b := one.step(t), four.step(t)
		near(t, "the step", b.StepSize, a.StepSize, 1e-6)
		near(t, "the batch", float64(b.BatchSize), float64(a.BatchSize), 0)
	}
}

func TestOnlyTheBatchGradient(t *testing.T) {
	tr := newTrainer(t, standard())
	tr.hand = func(_ *trainer, r *report) {
		r.Grad, r.BatchSize, r.Samples = times(1/float64(len(r.Samples)), sumOf(r.Samples)), len(r.Samples), nil
	}
	tr.run(t).wantConverged(t)
	if said := tr.messages(chain.EventUnavailable); len(said) != 1 || !strings.Contains(said[0], "only the batch's gradient") {
		t.Errorf("the log says %q", said)
	}
	if !tr.last().Signals.Number(signals.StepCap).IsKnown() {
		t.Error("the step has no cap")
	}
}

func TestATinyStartInBfloat16(t *testing.T) {
	tr := newTrainer(t, options{BatchSize: 16, Budget: 16 * 1000})
	// The best weights are at 1, and the start at 1e-8.
	tr.round = func(x float64) float64 {
		return float64(math.Float32frombits((math.Float32bits(float32(x+1))+0x8000)&^0xffff)) - 1
	}
	tr.hand = func(tr *trainer, r *report) {
		ones, at := slices.Repeat([]float64{1}, len(tr.X)), r.GradientAt
		r.Weights = sumOf([][]float64{tr.X, ones})
		r.GradientAt = func(grad, x []float64) error { return at(grad, sumOf([][]float64{x, times(-1, ones)})) }
	}
	for j := range tr.X {
		tr.X[j] = 1e-8 - 1
	}
	tr.run(t).wantConverged(t)
	var early, peak float64
	for i, step := range tr.steps {
		if peak = max(peak, step.Decision.StepSize); i < 100 {
			early = peak
		}
	}
	if early < peak/10 {
		t.Errorf("the step reached %v in the warm-up, and %v later", early, peak)
	}
}

func TestAScheduleThatStartsAtZero(t *testing.T) {
	o := standard()
	o.Chain.Mode = recipe.Guard
	tr := newTrainer(t, o)
	tr.hand = func(tr *trainer, r *report) {
		r.OwnStepSize = chain.Known(min(0.03, 0.002*max(0, float64(len(tr.steps)-5))))
	}
	start := slices.Clone(tr.X)
	for range 6 {
		tr.step(t)
	}
	// Saving fails on a NaN.
	if _, err := tr.tuner.Save(); err != nil || !slices.Equal(tr.X, start) {
		t.Fatal(tr.X, err)
	}
	near(t, "the last step", tr.run(t).last().Decision.StepSize, 0.03, 1e-12)
	if gap := tr.last().Signals.Number(signals.LossMean).Or(math.NaN()) / tr.steps[0].Observation.Loss; !(gap < 0.2) {
		t.Errorf("the loss fell to %v of the first", gap)
	}
}

func TestTheLossScaleHalvesAfterAnOverflow(t *testing.T) {
	plain, mixed := newTrainer(t, standard()).run(t), newTrainer(t, standard())
	scale := 1024.0
	mixed.hand = func(tr *trainer, r *report) {
		if len(tr.steps) == 3 || len(tr.steps) == 200 {
			overflowed := report{Loss: r.Loss, Weights: r.Weights, Samples: [][]float64{times(math.Inf(1), r.Samples[0])}, LossScale: scale}
			if _, d, err := tr.tuner.Step(overflowed); err != nil || !d.Skip {
				t.Fatal(d, err)
			}
			scale /= 2
		}
		for i := range r.Samples {
			r.Samples[i] = times(scale, r.Samples[i])
		}
		at := r.GradientAt
		r.LossScale, r.GradientAt = scale, func(grad, x []float64) error {
			defer func() { copy(grad, times(scale, grad)) }()
			return at(grad, x)
		}
	}
	mixed.run(t)
	nearAll(t, "a weight", mixed.X, plain.X, 0)
	if c := signals.C; mixed.last().Signals.Number(c) != plain.last().Signals.Number(c) || len(mixed.messages(chain.EventSkip)) != 2 {
		t.Errorf("the fit moved, or the events are not one an overflow: %v", mixed.events)
	}
}

func TestMonitoringChangesNothing(t *testing.T) {
	tr := newTrainer(t, options{BatchSize: 16, Budget: 16 * 200, Chain: recipe.Options{Mode: recipe.Monitor}})
	tr.hand = func(_ *trainer, r *report) {
		r.OwnStepSize, r.Grad, r.BatchSize, r.Samples = chain.Known(0.05), times(1.0/16, sumOf(r.Samples)), 16, nil
	}
	bare := estest.New(1)
	for range 200 {
		_, _, each := bare.Draw(16).Gradients(bare.X)
		for j, g := range times(1.0/16, sumOf(each)) {
			bare.X[j] -= 0.05 * g
		}
	}
	if tr.run(t); !slices.Equal(tr.X, bare.X) || !tr.last().Signals.Number(signals.L).IsKnown() {
		t.Errorf("with probes the weights are %v, and without %v", tr.X, bare.X)
	}
}

func TestTheLargerBatchDoesNotFit(t *testing.T) {
	fixed := standard()
	fixed.Chain.Settings.BatchGrowth.MaxFactor = 1
	eager := standard()
	eager.Chain.Settings.BatchGrowth.Room = 100
	never, tr := newTrainer(t, fixed), newTrainer(t, eager)
	if tr.tuner.RefuseBatch() == nil {
		t.Error("the first batch was refused with nothing to go back to")
	}
	refusals := 0
	for !tr.tuner.Done() {
		if tr.tuner.BatchSize() > 16 {
			tr.tuner.AddSample(tr.X)
			must(t, tr.tuner.RefuseBatch())
			refusals++
		}
		near(t, "the step", tr.step(t).StepSize, never.step(t).StepSize, 1e-9)
	}
	if refusals != 1 {
		t.Errorf("a larger batch was asked for %d times", refusals)
	}
}

func TestPluginsInEitherOrder(t *testing.T) {
	forward, backward := standard(), standard()
	forward.Chain.Builtins = recipe.Record{Chain: recipe.Names()}.Options().Builtins
	backward.Chain.Builtins = slices.Clone(forward.Chain.Builtins)
	slices.Reverse(backward.Chain.Builtins)
	nearAll(t, "a weight", newTrainer(t, backward).run(t).X, newTrainer(t, forward).run(t).X, 0)
}

func TestNegativeCurvatureAndANegativeLoss(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	tu, _ := newTuner(t, options{BatchSize: 8, Budget: 8 * 400})
	x := []float64{0.3} // f = cos x − 5 is concave up to π/2, and least at π.
	for !tu.Done() {
		jitter := noise(rng, tu.BatchSize(), 1, 0)
		r := report{Loss: math.Cos(x[0]) - 5, Weights: x, GradientAt: func(grad, x []float64) error {
			grad[0] = sumOf(jitter)[0]/float64(10*len(jitter)) - math.Sin(x[0])
			return nil
		}}
		for _, e := range jitter {
			tu.AddSample([]float64{e[0]/10 - math.Sin(x[0])})
		}
		grad, d, err := tu.Step(r)
		if must(t, err); !(d.StepSize > 0) {
			t.Fatalf("step %d: %+v", tu.Chain().Steps(), d)
		}
		x[0] -= d.StepSize * grad[0]
	}
	near(t, "the loss", math.Cos(x[0]), -1, 1e-3)
}
