package progress_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"gonum.org/v1/gonum/stat"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/internal/plugintest"
	"github.com/estune/estune/plugins/progress"
)

// follow feeds the plugin the losses of steps 1 to n.
func follow(t *testing.T, n int, loss func(k float64) float64) *plugintest.Rig {
	r := plugintest.New(t, progress.New())
	for k := range n {
		r.Step(chain.Observation{Loss: loss(float64(k + 1)), GradNormSq: 1})
	}
	return r
}

// noisy adds the same normal noise on every call with that seed.
func noisy(seed uint64, sigma float64, loss func(k float64) float64) func(float64) float64 {
	random := rand.New(rand.NewPCG(seed, 1))
	return func(k float64) float64 { return loss(k) + sigma*random.NormFloat64() }
}

func hyperbola(k float64) float64 { return 3 + 100/k }
func logarithm(k float64) float64 { return 20 - 2*math.Log(k) }

// The gap is a difference of means under the weights t³ and t⁹, over 1/4 − 1/10. For a/t those means are 4a/3k and 10a/9k.
const hyperbolaFactor = (4.0/3 - 10.0/9) / 0.15

func TestTheGapOfALossWithNoNoise(t *testing.T) {
	for name, c := range map[string]struct {
		loss func(float64) float64
		want float64
	}{
		"a steady −df/d ln k": {logarithm, 2},
		"c + a/k":             {hyperbola, hyperbolaFactor * 100 / 1000},
		"a constant":          {func(float64) float64 { return 3 }, 0},
		"a loss that rises":   {math.Sqrt, 0},
	} {
		r := follow(t, 1000, c.loss)
		plugintest.Near(t, name, r.Number(signals.LossSlope), c.want, 0.02)
		if got := r.Number(signals.LossSlopeError); c.want > 0 && !(got < c.want/20) {
			t.Errorf("%s: the gap's error is %g", name, got)
		}
	}
	plugintest.Near(t, "the mean", follow(t, 1000, hyperbola).Number(signals.LossMean), 3+100*10.0/9/1000, 1e-3)
}

func TestTheGapsErrorIsItsScatterOverManyRuns(t *testing.T) {
	var gaps, errs, spreads []float64
	for seed := range uint64(300) {
		r := follow(t, 300, noisy(seed, 0.3, hyperbola))
		gaps, errs = append(gaps, r.Number(signals.LossSlope)), append(errs, r.Number(signals.LossSlopeError))
		spreads = append(spreads, r.Number(signals.LossSpread))
	}
	plugintest.Near(t, "the mean gap", stat.Mean(gaps, nil), hyperbolaFactor*100/300, 0.05)
	plugintest.Near(t, "its error", stat.Mean(errs, nil), stat.StdDev(gaps, nil), 0.1)
	plugintest.Near(t, "the spread", stat.Mean(spreads, nil), 0.3*math.Sqrt(2/math.Pi), 0.05)
}

func TestScalingOrShiftingTheLoss(t *testing.T) {
	wavy := func(k float64) float64 { return logarithm(k) + math.Sin(k/4) }
	want, loss := follow(t, 300, noisy(1, 0.1, wavy)), noisy(1, 0.1, wavy)
	got := follow(t, 300, func(k float64) float64 { return 1e-3*loss(k) - 50 })
	for signal, scale := range map[chain.Number]float64{signals.LossSlope: 1e-3, signals.LossSlopeError: 1e-3, signals.LossSpread: 1e-3, signals.Persistence: 1} {
		plugintest.Near(t, signal.Name(), got.Number(signal), scale*want.Number(signal), 1e-6)
	}
}

func TestAJumpIsNeitherProgressNorASetback(t *testing.T) {
	for name, c := range map[string]struct {
		term      func(k float64) float64
		isIgnored bool
	}{
		"down":                {func(k float64) float64 { return -50 * math.Floor(k/251) }, true},
		"up":                  {func(k float64) float64 { return 50 * math.Floor(k/251) }, true},
		"for one step":        {func(k float64) float64 { return map[float64]float64{280: 50}[k] }, true},
		"up, early":           {func(k float64) float64 { return 50 * min(1, math.Floor(k/95)) }, false},
		"up, again and again": {func(k float64) float64 { return 50 * math.Floor(k/140) }, false},
	} {
		got := follow(t, 300, noisy(1, 0.01, func(k float64) float64 { return logarithm(k) + c.term(k) })).Number(signals.LossSlope)
		if (math.Abs(got/2-1) < 0.1) != c.isIgnored {
			t.Errorf("%s: the gap is %g, and 2 without the jump", name, got)
		}
	}
}

func TestPersistenceTellsOrderedBatchesFromIndependentOnes(t *testing.T) {
	for name, c := range map[string]struct {
		loss        func(float64) float64
		least, most float64
	}{
		"independent":        {func(float64) float64 { return 1 }, 1, 1.01},
		"falling":            {logarithm, 1, 1.01},
		"in order":           {func(k float64) float64 { return math.Sin(k / 4) }, 2, 16},
		"one jump":           {func(k float64) float64 { return 50 * math.Floor(k/900) }, 1, 1.01},
		"getting worse":      {func(k float64) float64 { return k / 20 }, 2, 16},
		"in order, long ago": {func(k float64) float64 { return math.Sin(min(k, 50) / 4) }, 1, 1.05},
	} {
		if got := follow(t, 1000, noisy(1, 0.1, c.loss)).Number(signals.Persistence); !(got >= c.least && got <= c.most) {
			t.Errorf("%s: the persistence is %g, want %g to %g", name, got, c.least, c.most)
		}
	}
}

func TestTheSecondMoment(t *testing.T) {
	// Each case follows 1,000 steps at ‖g‖² = 4. The recent mean has a memory of 50, and the long one weighs step t by t².
	const longShareOfOne = 3.0 / 1003
	for name, c := range map[string]struct {
		steps        int
		o            chain.Observation
		recent, long float64
	}{
		"gradients of zero":       {500, chain.Observation{}, 4, 4},
		"an outlier counts as 16": {1, chain.Observation{GradNormSq: 1e9}, 4 + 12.0/50, 4 + 12*longShareOfOne},
		"a lasting rise":          {1000, chain.Observation{GradNormSq: 4000}, 4000, 4000 * 7 / 8},
		"a lasting fall":          {1000, chain.Observation{GradNormSq: 1e-3}, 1e-3, 4.0 / 8},
		"a doubled batch":         {1, chain.Observation{GradNormSq: 2, BatchSize: 16}, 2, 2},
	} {
		r := plugintest.New(t, progress.New())
		r.Repeat(1000, chain.Observation{GradNormSq: 4})
		r.Repeat(c.steps, c.o)
		plugintest.Near(t, name+", recent", r.Number(signals.SecondMoment), c.recent, 0.01)
		plugintest.Near(t, name+", long", r.Number(signals.LongSecondMoment), c.long, 0.01)
	}
}

func TestALargerBatchNarrowsTheSpreadAtOnce(t *testing.T) {
	r := follow(t, 1000, noisy(1, 1, hyperbola))
	spread, err := r.Number(signals.LossSpread), r.Number(signals.LossSlopeError)
	r.Step(chain.Observation{Loss: 3.5, GradNormSq: 1, BatchSize: 32})
	plugintest.Near(t, "the spread", r.Number(signals.LossSpread), spread/2, 0.05)
	plugintest.Near(t, "the gap's error", r.Number(signals.LossSlopeError), err, 0.05)
	loss := noisy(2, 0.5, func(float64) float64 { return 3.1 })
	for range 750 {
		r.Step(chain.Observation{Loss: loss(0), GradNormSq: 1, BatchSize: 32})
	}
	plugintest.Near(t, "the error after four times the samples", r.Number(signals.LossSlopeError), err/2, 0.1)
}

func TestRareBatchesCountInAdamsSecondMomentWithoutTheirMetric(t *testing.T) {
	sparse, dense, asked := plugintest.New(t, progress.New()), plugintest.New(t, progress.New()), 0
	for k := range 700 {
		o := chain.Observation{GradNormSq: 10, Optimizer: chain.Optimizer{Preconditioned: true}}
		if k > 20 && k%24 != 7 {
			o.GradNormSq = 0.001
		}
		o.MetricGradNormSq = chain.Known(50 * o.GradNormSq)
		if dense.Step(o); sparse.Measure().Has(chain.MeasureMetric) {
			asked++
		} else {
			o.MetricGradNormSq = chain.Value{}
		}
		sparse.Step(o)
	}
	plugintest.Near(t, "the second moment", sparse.Number(signals.SecondMoment), dense.Number(signals.SecondMoment), 0.01)
	plugintest.Near(t, "its long mean", dense.Number(signals.LongSecondMoment), 50*10.0/24, 0.1)
	if asked < 700/12 || asked > 100 {
		t.Errorf("the metric was asked for %d times", asked)
	}
}

func TestOneOddBatchDoesNotSetTheRatioOfTheMetric(t *testing.T) {
	r, o := plugintest.New(t, progress.New()), chain.Observation{GradNormSq: 1, Optimizer: chain.Optimizer{Preconditioned: true}}
	for _, s := range []struct {
		steps  int
		metric chain.Value
	}{{500, chain.Known(10)}, {1, chain.Known(20)}, {500, chain.Value{}}} {
		o.MetricGradNormSq = s.metric
		r.Repeat(s.steps, o)
	}
	plugintest.Near(t, "the second moment", r.Number(signals.SecondMoment), 10, 0.05)
}

func TestTheEstimatesGoBackWithTheWeights(t *testing.T) {
	r, o := follow(t, 300, logarithm), chain.Observation{Loss: logarithm(301), GradNormSq: 1}
	r.Keep(o)
	r.Repeat(20, chain.Observation{Loss: o.Loss + 0.1, GradNormSq: 100})
	r.GoBack(o)
	r.Step(o)
	plugintest.Near(t, "the gap", r.Number(signals.LossSlope), 2, 0.03)
	plugintest.Near(t, "the second moment", r.Number(signals.SecondMoment), 1, 1e-12)
}
