package autostep_test

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/autostep"
	"github.com/estune/estune/plugins/internal/plugintest"
)

// run has a second moment of 4, and weights of norm 10 that are at their distance from the second step on.
type run struct {
	given     plugintest.Signals
	optimizer chain.Optimizer
	distance  float64
	// length is in steps, and 10,000 by default.
	length  int64
	without string
}

const unknown = -1

func (c run) observation() chain.Observation {
	return chain.Observation{
		GradNormSq: 4, WeightNormSq: chain.Known(100), DistanceSq: chain.Known(c.distance * c.distance),
		Optimizer: c.optimizer, Budget: plugintest.Batch * max(0, cmp.Or(c.length, 10000)),
	}
}

func (c run) newRig(t *testing.T) *plugintest.Rig {
	r := plugintest.New(t, plugintest.Must(autostep.New(autostep.Settings{Without: c.without})))
	r.Given[signals.SecondMoment] = 4
	maps.Copy(r.Given, c.given)
	return r
}

// settle makes 300 steps, after which the first is forgotten.
func (c run) settle(t *testing.T) *plugintest.Rig {
	r, first := c.newRig(t), c.observation()
	first.DistanceSq = chain.Known(0)
	r.Step(first)
	r.Repeat(299, c.observation())
	return r
}

func gap(gap, err float64) plugintest.Signals {
	return plugintest.Signals{signals.LossSlope: gap, signals.LossSlopeError: err}
}

func with(given plugintest.Signals, s chain.Number, x float64) plugintest.Signals {
	given[s] = x
	return given
}

// descent makes G half of the second moment.
func descent(smoothness float64) plugintest.Signals {
	return plugintest.Signals{signals.NoiseScale: plugintest.Batch, signals.L: smoothness}
}

var adam = chain.Optimizer{Momentum: 0.9, Dampening: 0.9, Preconditioned: true}

// The formulas are those of the table in docs/method.md.
func TestTheAllowanceFollowsTheEvidence(t *testing.T) {
	travelled, distrust := 100*math.Sqrt(4.0/2000), math.Pow(1.1, 5)
	start := func(length float64) float64 { return 0.6 * 10 * math.Sqrt(4/length) }
	for name, c := range map[string]struct {
		run
		want float64
	}{
		"a loss that says nothing":    {run{distance: 100}, 1.1 * travelled},
		"a range that has room":       {run{distance: 100, given: gap(1, 5)}, 1.1 * travelled},
		"a range above the distance":  {run{distance: 100, given: gap(1.5, 0.1)}, 6 * (1.5 - 0.1)},
		"a range below it":            {run{distance: 100, given: gap(0.5, 0.1)}, 6 * (0.5 + 0.8*0.1)},
		"a range far above it":        {run{distance: 100, given: gap(100, 0)}, 2.2 * travelled},
		"a range far below it":        {run{distance: 100, given: gap(1e-3, 0)}, 0.2 * travelled},
		"Adam":                        {run{distance: 100, given: gap(1, 0), optimizer: adam}, 0.48 * 6},
		"momentum":                    {run{distance: 100, given: gap(1, 0), optimizer: chain.Optimizer{Momentum: 0.9}}, 6.0 / 10},
		"a measured gain":             {run{distance: 100, given: gap(1, 0), optimizer: chain.Optimizer{SteadyGain: 3}}, 6.0 / 3},
		"the floor G/L":               {run{distance: 100, given: descent(0.125)}, 0.5 * 2 / 0.125},
		"one far over a flat loss":    {run{distance: 100, given: with(descent(0.125), signals.LossSlopeError, 1e-3)}, 8.0 / 2},
		"one that its range allows":   {run{distance: 100, given: with(descent(0.125), signals.LossSlopeError, 0.6)}, 2 * 6 * 0.8 * 0.6},
		"weights that have not moved": {run{}, 1.1 * start(10000)},
		"those in a short run":        {run{length: 350}, 1.1 * start(700)},
		"those with proof":            {run{length: 350, given: gap(100, 0)}, 2.2 * start(350)},
		"those of unknown length":     {run{length: unknown, given: gap(100, 0)}, 2.2 * start(400)},
		"a persistent distance":       {run{distance: 100, given: plugintest.Signals{signals.Persistence: 1.1}}, 1.1 * travelled / distrust},
		"a persistent floor":          {run{distance: 100, given: with(gap(1.5, 0), signals.Persistence, 1.1)}, 9 / distrust},
		"shrinking gradients":         {run{distance: 100, given: with(gap(1, 0), signals.LongSecondMoment, 10)}, 6 * 4 / (0.65 * 10)},
		"those under the distance":    {run{distance: 100, given: plugintest.Signals{signals.LongSecondMoment: 16}}, 1.1 * travelled / 2},
		"without the distance":        {run{distance: 100, given: gap(100, 0), without: "distance"}, 600},
		"without the gap":             {run{distance: 100, given: gap(100, 0), without: "gap"}, 1.1 * travelled},
		"without the spread":          {run{distance: 100, given: gap(0.5, 5), without: "spread"}, 3},
		"without the noise":           {run{distance: 100, given: descent(0.25), without: "noise"}, 1.1 * travelled},
		"without the optimizer":       {run{distance: 100, given: gap(1, 0), optimizer: adam, without: "optimizer"}, 6},
		"without the persistence":     {run{distance: 100, given: plugintest.Signals{signals.Persistence: 2}, without: "persistence"}, 1.1 * travelled},
	} {
		plugintest.Near(t, name, c.settle(t).Number(signals.AutoStep), c.want/4, 1e-4)
	}
}

func TestTheAllowanceIsAveragedInLogarithms(t *testing.T) {
	c := run{distance: 100, given: gap(1, 0)}
	r := c.settle(t)
	r.Given[signals.LossSlope] = 0.25
	r.Step(c.observation())
	plugintest.Near(t, "the step", r.Number(signals.AutoStep), 6.0/4*math.Pow(0.25, 1/(1+0.15*300)), 1e-4)
}

func TestTheDistanceIsSpreadOverUpdatesOfThePresentSize(t *testing.T) {
	c := run{distance: 100, length: 1000}
	r, o := c.newRig(t), c.observation()
	r.Step(run{length: 1000}.observation())
	o.BatchSize = 16
	r.Repeat(400, o)
	// Averaging the logarithm of 1/√k over the last 15% raises it by 0.15/2.
	plugintest.Near(t, "the step", r.Number(signals.AutoStep), 1.1*100/math.Sqrt(4*400)*math.Exp(0.15/2), 0.01)
}

func TestALargeGradientShrinksItsOwnStepUnlessItIsPreconditioned(t *testing.T) {
	for _, c := range []struct {
		run
		normSq, want float64
	}{{run{}, 8, 1}, {run{}, 80, 0.1}, {run{optimizer: adam}, 80, 1}, {run{without: "spike"}, 80, 1}} {
		r, o := c.settle(t), c.observation()
		before := r.Number(signals.AutoStep)
		o.GradNormSq = c.normSq
		r.Step(o)
		plugintest.Near(t, fmt.Sprint(c), r.Number(signals.AutoStep)/before, c.want, 1e-4)
	}
}

func TestTheFirstStepHardlyMovesTheWeights(t *testing.T) {
	for name, c := range map[string]struct {
		normSq    chain.Value
		optimizer chain.Optimizer
		norm      float64
	}{
		"reported":   {chain.Known(100), chain.Optimizer{}, 10},
		"unreported": {chain.Value{}, chain.Optimizer{}, 3},
		"near zero":  {chain.Known(1e-6), chain.Optimizer{}, 3},
		// In Adam's metric, n weights of 0.05 have 0.05 times the norm of the gradient.
		"unreported under Adam": {chain.Value{}, adam, 0.05 * 2},
	} {
		r := run{given: gap(100, 0)}.newRig(t)
		r.Step(chain.Observation{GradNormSq: 4, WeightNormSq: c.normSq, Optimizer: c.optimizer})
		plugintest.Near(t, name, r.Number(signals.AutoStep)*2, 0.002*c.norm, 1e-9)
	}
}

func TestWarmUpAndDecayCountSamples(t *testing.T) {
	for _, c := range []struct {
		length, at    int
		warmUp, decay float64
		overruns      int
	}{
		{1000, 0, 0.01, 1, 0}, {1000, 49, 0.51, 1, 0}, {1000, 599, 1, 1, 0}, {1000, 899, 1, 101.0 / 400, 0}, {1000, 1101, 1, 0.02, 1},
		{1e6, 199, 201.0 / 400, 1, 0}, {1e6, 399, 1, 1, 0},
		{0, 0, 1.0 / 15, 1, 0}, {0, 1199, 1, 1 / math.Sqrt(1+1199.0/400), 0}, {0, 7001, 1, 0.25, 0},
	} {
		r, o := run{}.newRig(t), chain.Observation{Budget: int64(8 * c.length)}
		r.Step(o)
		// The batch doubles after the first step, and the last one starts after c.at batches of the first size.
		o.BatchSize = 16
		r.Repeat((c.at+1)/2, o)
		plugintest.Near(t, fmt.Sprint(c, " warm-up"), r.Number(signals.WarmUp), c.warmUp, 1e-9)
		plugintest.Near(t, fmt.Sprint(c, " decay"), r.Number(signals.Decay), c.decay, 1e-9)
		if r.Events["overrun"] != c.overruns {
			t.Errorf("%v: the events are %v", c, r.Events)
		}
	}
	plugintest.Near(t, "without the warm-up", run{without: "warm-up"}.settle(t).Number(signals.WarmUp), 1, 0)
}

func TestTheSupportedStepOwesNothingToTheDistance(t *testing.T) {
	fromNorm := 1.1 * 0.6 * 10 * math.Sqrt(4.0/1000)
	for name, c := range map[string]struct {
		run
		firstLoss, jitter, want float64
	}{
		"the weights' norm":       {run{distance: 1e6}, 0, 0, fromNorm},
		"as far as there is room": {run{given: gap(0.01, 0)}, 0, 0, 2 * 6 * 0.01},
		"a fall of the loss":      {run{}, 5, 0, 3 * 5},
		"with momentum":           {run{optimizer: chain.Optimizer{Momentum: 0.9}}, 5, 0, 3 * 5.0 / 10},
		// The peak is 1, and the loss rises by 0.5 a step on average.
		"less its noise":    {run{}, 5, 1, 3 * (5 - 1 - 1.5*0.5)},
		"a persistent fall": {run{given: plugintest.Signals{signals.Persistence: 1.1}}, 5, 0, 3 * 5 / math.Pow(1.1, 5)},
		"G/L":               {run{given: descent(0.1)}, 0, 0, 0.15 * 2 / 0.1},
		"not under Adam":    {run{given: descent(0.1), optimizer: adam}, 0, 0, fromNorm},
	} {
		r, first, o := c.newRig(t), c.observation(), c.observation()
		first.Loss, first.DistanceSq = c.firstLoss, chain.Known(0)
		r.Step(first)
		for k := range 300 {
			o.Loss = c.jitter * float64(k%2)
			r.Step(o)
		}
		plugintest.Near(t, name, r.Number(signals.SupportedStep), c.want/4, 0.01)
	}
}

func TestTheFirstSupportedStepOfWeightsThatGiveLittleScale(t *testing.T) {
	fromNorm := func(norm float64) float64 { return 1.1 * 0.6 * norm * math.Sqrt(4.0/1000) }
	for name, c := range map[string]struct {
		o    chain.Observation
		want float64
	}{
		"none, so the loss gives it": {chain.Observation{Loss: 7}, 7},
		"small ones under Adam":      {chain.Observation{Loss: 7, WeightNormSq: chain.Known(1e-4), Optimizer: adam}, fromNorm(0.05 * 2 / 2)},
		"some that have moved":       {chain.Observation{WeightNormSq: chain.Known(100), DistanceSq: chain.Known(36)}, fromNorm(10 - 6)},
	} {
		r := run{}.newRig(t)
		c.o.Budget = 8 * 1000
		r.Step(c.o)
		plugintest.Near(t, name, r.Number(signals.SupportedStep), c.want/4, 1e-9)
	}
}

func TestTheStepsLengthsStandInForADistanceThatIsNotReported(t *testing.T) {
	// Steps of length ℓ in no common direction cover ℓ·√k.
	r, o, travelSq := run{without: "warm-up"}.newRig(t), run{length: 1000}.observation(), 0.0
	o.DistanceSq = chain.Value{}
	for range 900 {
		r.Step(o)
		travelSq += math.Pow(2*r.Number(signals.AutoStep), 2)
	}
	plugintest.Near(t, "the step", r.Number(signals.AutoStep), 1.1*math.Sqrt(travelSq/4/900), 0.1)
}

func TestTheDistanceIsAskedForLessOftenAndItsFarthestCounts(t *testing.T) {
	c := run{distance: 100}
	r, asked := c.settle(t), 0
	before := r.Number(signals.AutoStep)
	for range 1500 {
		if r.Step(run{distance: 1}.observation()).Measure.Has(chain.MeasureDistance) {
			asked++
		}
	}
	plugintest.Near(t, "the step", r.Number(signals.AutoStep), before, 1e-4)
	if asked < 15 || asked > 30 {
		t.Errorf("it was asked for %d times in 1,500 steps", asked)
	}
}

func TestTheStepGoesBackWithTheWeightsAndTheScheduleStays(t *testing.T) {
	c := run{distance: 100}
	r := c.settle(t)
	r.Keep(c.observation())
	kept := r.Number(signals.AutoStep)
	r.Repeat(197, run{distance: 1e6}.observation())
	r.GoBack(c.observation())
	r.Step(c.observation())
	plugintest.Near(t, "the step", r.Number(signals.AutoStep), kept, 1e-4)
	plugintest.Near(t, "the warm-up", r.Number(signals.WarmUp), 1, 0.01)
}

func TestWithNoGradientThereIsNoStepAndOneEvent(t *testing.T) {
	r := run{given: plugintest.Signals{signals.SecondMoment: 0}}.settle(t)
	if !math.IsNaN(r.Number(signals.AutoStep)) || r.Events[chain.EventUnavailable] != 1 {
		t.Errorf("the step is %g, and the events %v", r.Number(signals.AutoStep), r.Events)
	}
}

func TestAnUnknownPartIsRefused(t *testing.T) {
	if _, err := autostep.New(autostep.Settings{Without: "warmup"}); err == nil {
		t.Error("it was accepted")
	}
}
