// Package progress estimates the running terms of the ES model that need no probe: the loss gap f − f*, the spread of
// the loss and the second moment E‖g‖². It reads only differences of the loss, so a constant added to it changes nothing.
package progress

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "progress"

const (
	// Two means weigh step t of k by t^slowPower and t^fastPower. The mean of ln(t/k) under t^p is −1/(p+1), so their
	// difference over logLag is −df/d ln t, which is the gap itself if that falls as 1/t.
	slowPower = 3
	fastPower = 9
	logLag    = 1.0/(slowPower+1) - 1.0/(fastPower+1)
	// After settleSteps, a loss counts as at most outlier spreads above the mean, and a squared norm as at most outlier
	// times its mean. One spike then fades quickly, and a lasting change still comes through in a few steps.
	settleSteps = 10
	outlier     = 50
	// momentWindow is the memory of the second moment, in updates.
	momentWindow = 50
	// A preconditioned optimizer is asked for its norm each time the run has grown by 1/metricDivisor, and at least
	// every maxMetricGap steps.
	metricDivisor = 8
	maxMetricGap  = 12
)

// state holds the spread and the second moment as they would be at the first batch size, so that they follow a change
// of the batch at once.
type state struct {
	FirstBatch   int     `json:"first_batch"`
	Slow         float64 `json:"slow"`
	Fast         float64 `json:"fast"`
	Spread       float64 `json:"spread"`
	SecondMoment float64 `json:"second_moment"`
	MomentStep   int64   `json:"moment_step"`
}

// Plugin is the progress monitor.
type Plugin struct{ chain.JSONState[state] }

// New returns the monitor.
func New() *Plugin { return &Plugin{} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Monitor, StateVersion: 1, FirstMeasure: chain.MeasureMetric,
		Doc:      "Estimates the loss gap from the run's progress, the spread of the loss, and the gradient's second moment.",
		Provides: []chain.Signal{signals.LossMean, signals.LossGap, signals.LossSpread, signals.SecondMoment},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if s.FirstBatch == 0 {
		*s = state{FirstBatch: o.BatchSize, Slow: o.Loss, Fast: o.Loss}
	}
	growth := float64(o.BatchSize) / float64(s.FirstBatch)
	steps := float64(in.Samples)/float64(o.BatchSize) + 1

	loss, second := o.Loss, o.SecondMoment().Or(0)*growth
	if in.Step >= settleSteps && s.Spread > 0 && s.SecondMoment > 0 {
		loss, second = min(loss, s.Fast+outlier*s.Spread/math.Sqrt(growth)), min(second, outlier*s.SecondMoment)
	}

	fastWeight := (fastPower + 1) / (steps + fastPower)
	s.Spread += fastWeight * (math.Abs(loss-s.Fast)*math.Sqrt(growth) - s.Spread)
	s.Fast += fastWeight * (loss - s.Fast)
	s.Slow += (slowPower + 1) / (steps + slowPower) * (loss - s.Slow)
	out.Set(signals.LossMean, s.Fast)
	out.Set(signals.LossSpread, s.Spread/math.Sqrt(growth))
	out.Set(signals.LossGap, max(0, s.Slow-s.Fast)/logLag)

	// Gradients of zero are left out: they would let the mean, which divides the step, sink to nothing.
	if second > 0 {
		weight := min(1, float64(in.Step-s.MomentStep)/min(momentWindow, float64(in.Step)/4+1))
		if s.SecondMoment == 0 {
			weight = 1
		}
		s.SecondMoment, s.MomentStep = (1-weight)*s.SecondMoment+weight*second, in.Step
	}
	if s.SecondMoment > 0 {
		out.Set(signals.SecondMoment, s.SecondMoment/growth)
	}
	if o.Optimizer.Preconditioned && in.Step+1-s.MomentStep >= min(maxMetricGap, in.Step/metricDivisor) {
		out.Measure = chain.MeasureMetric
	}
	return nil
}
