package loop_test

import (
	"cmp"
	"maps"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/estune/estune/adapters/loop"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// direction gives one weight's update at a rate of 1, from its gradient and its own two numbers of state.
type direction func(g float64, m, v *float64) float64

func heavyBall(beta float64) direction {
	return func(g float64, m, _ *float64) float64 { *m = beta**m + g; return *m }
}

func quasiHyperbolic(beta, direct, averaged float64) direction {
	return func(g float64, m, _ *float64) float64 { *m = beta**m + g; return direct*g + averaged**m }
}

var linearOptimizers = map[string]direction{
	"sgd": heavyBall(0), "momentum 0.9": heavyBall(0.9), "momentum 0.7": heavyBall(0.7), "momentum 0.97": heavyBall(0.97),
	"nesterov": quasiHyperbolic(0.9, 1, 0.9), "a thousandth of QHM": quasiHyperbolic(0.99, 3e-4, 7e-6),
}

// noisyBowl is Σ curvature·x²/2, whose gradient gets noise of the given spread.
type noisyBowl struct {
	curvature, noise float64
	x, m, v, batch   []float64
	random           *rand.Rand
}

func newNoisyBowl(size int, curvature, noise float64) *noisyBowl {
	b := &noisyBowl{curvature, noise, make([]float64, size), make([]float64, size), make([]float64, size), make([]float64, size), rand.New(rand.NewPCG(1, 2))}
	for i := range b.x {
		b.x[i] = b.random.NormFloat64()
	}
	return b
}

func (b *noisyBowl) gradientAt(grad, x []float64) error {
	for i := range x {
		grad[i] = b.curvature*x[i] + b.batch[i]
	}
	return nil
}

func (b *noisyBowl) loss() (sum float64) {
	for _, x := range b.x {
		sum += b.curvature * x * x / 2
	}
	return sum
}

// train returns the tuner's last step.
func (b *noisyBowl) train(t *testing.T, u direction, mode recipe.Mode, rate float64, steps int) *chain.Input {
	t.Helper()
	options := recipe.Options{Mode: mode, Without: []string{"esfit", "regime", "batchgrowth"}}
	tuner, err := loop.New(loop.Options[float64]{Chain: options, Optimizer: chain.Optimizer{Measured: true}, Budget: int64(steps)})
	must(t, err)
	tuner.Chain().Warnings = nil
	grad := make([]float64, len(b.x))
	for range steps {
		for i := range b.batch {
			b.batch[i] = b.noise * b.random.NormFloat64()
		}
		must(t, b.gradientAt(grad, b.x))
		_, d, err := tuner.Step(loop.Report[float64]{
			Loss: b.loss(), Weights: b.x, Grad: grad, BatchSize: 1, GradientAt: b.gradientAt, OwnStepSize: chain.Known(rate),
		})
		must(t, err)
		for i := 0; i < len(grad) && !d.Skip; i++ {
			b.x[i] -= d.StepSize * u(grad[i], &b.m[i], &b.v[i])
		}
	}
	return tuner.Chain().Last()
}

// stableLimit finds by bisection the rate at which the optimizer starts to diverge on a parabola.
func stableLimit(u direction, curvature float64) float64 {
	low, high := 1e-9, 1e9
	for range 40 {
		rate, x, m, v := math.Sqrt(low*high), 1.0, 0.0, 0.0
		for range 5000 {
			x -= rate * u(curvature*x, &m, &v)
		}
		if math.Abs(x) < 1e3 {
			low = rate
		} else {
			high = rate
		}
	}
	return low
}

func TestAMeasuredOptimizersCapIsWhereItStartsToDiverge(t *testing.T) {
	const curvature = 7
	for name, u := range linearOptimizers {
		for _, size := range []int{3, 5000} {
			limit := stableLimit(u, curvature)
			last := newNoisyBowl(size, curvature, 1).train(t, u, recipe.Monitor, limit/50, 1000)
			tolerance := cmp.Or(map[string]float64{"sgd": 0.001}[name], 0.1)
			if got := last.Signals.Number(signals.StepCap).Or(0); math.Abs(got/limit-1) > tolerance {
				t.Errorf("%s on %d weights: the cap is %.4g, and it diverges from %.4g", name, size, got, limit)
			}
		}
	}
}

func TestTheMeasuredGainIsThatOfASteadyGradient(t *testing.T) {
	for name, u := range linearOptimizers {
		var steady, m, v float64
		for range 5000 {
			steady = u(1, &m, &v)
		}
		last := newNoisyBowl(2000, 1, 1).train(t, u, recipe.Monitor, stableLimit(u, 1)/50, 1000)
		if got := last.Observation.Optimizer.Gain(); math.Abs(got/steady-1) > 0.2 {
			t.Errorf("%s: the gain is %.4g; want %.4g", name, got, steady)
		}
	}
}

func lion(g float64, m, _ *float64) float64 {
	u := float64(cmp.Compare(0.9**m+0.1*g, 0))
	*m = 0.99**m + 0.01*g
	return u
}

func rmsProp(g float64, _, v *float64) float64 {
	*v = 0.99**v + 0.01*g*g
	return g / (math.Sqrt(*v) + 1e-8)
}

func adagrad(g float64, _, v *float64) float64 {
	*v += g * g
	return g / (math.Sqrt(*v) + 1e-10)
}

// On noise of spread σ, RMSprop divides by σ. Lion takes the sign of a mix whose spread is 0.1186·σ, and a sign moves
// with the mean of a normal variable at √(2/π) over its spread.
func TestTheGainOfOptimizersThatNormalise(t *testing.T) {
	const sigma = 3
	for name, c := range map[string]struct {
		u    direction
		want float64
	}{"rmsprop": {rmsProp, 1.0 / sigma}, "lion": {lion, math.Sqrt(2/math.Pi) / (0.1186 * sigma)}} {
		last := newNoisyBowl(2000, 0.01, sigma).train(t, c.u, recipe.Monitor, 1e-4, 1000)
		o := last.Observation
		if got := o.Optimizer.Gain() * o.SecondMoment().Or(0) / o.GradNormSq; math.Abs(got/c.want-1) > 0.2 {
			t.Errorf("%s: the weights follow a steady gradient by %.3g; want %.3g", name, got, c.want)
		}
	}
}

func TestEveryOptimizerLearnsAndSurvivesARateFarTooHigh(t *testing.T) {
	all := map[string]direction{"lion": lion, "rmsprop": rmsProp, "adagrad": adagrad}
	maps.Copy(all, linearOptimizers)
	for name, u := range all {
		for _, mode := range []recipe.Mode{recipe.Auto, recipe.Guard} {
			b := newNoisyBowl(100, 1, 0.3)
			start := b.loss()
			if b.train(t, u, mode, 1e7, 1500); !(b.loss() < start/50) {
				t.Errorf("%s in %s mode: the loss went from %.3g to %.3g", name, mode, start, b.loss())
			}
		}
	}
}

func TestWeightsThatSomethingElseMovesAreNotTakenForTheOptimizers(t *testing.T) {
	b, calls := newNoisyBowl(100, 1, 0.3), 0
	pruning := func(g float64, m, v *float64) float64 {
		if calls++; calls == 290*len(b.x) {
			clear(b.x[:50])
		}
		return heavyBall(0)(g, m, v)
	}
	if gain := b.train(t, pruning, recipe.Monitor, 1e-4, 300).Observation.Optimizer.Gain(); math.Abs(gain-1) > 0.01 {
		t.Errorf("SGD has the gain %.3g", gain)
	}
}

func TestTheStepStaysSmallWhileTheOptimizerWaits(t *testing.T) {
	last := newNoisyBowl(100, 1, 0.3).train(t, func(float64, *float64, *float64) float64 { return 0 }, recipe.Auto, 0, 100)
	if step := last.Decision.StepSize; !(step > 0 && step < 0.01) {
		t.Errorf("the step is %.3g, for weights of about 1", step)
	}
}
