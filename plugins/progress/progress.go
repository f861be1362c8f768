// Package progress estimates the two running terms of the ES model that need no probe: the loss gap f − f* and the
// second moment E‖g‖².
package progress

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "progress"

const (
	// Two means weigh step t by t^slowPower and t^fastPower. The mean of ln(t/k) under t^p is −1/(p+1).
	slowPower = 3
	fastPower = 9
	logLag    = 1.0/(slowPower+1) - 1.0/(fastPower+1)
	// momentWindow is the memory of the second moment, in steps.
	momentWindow = 50
	// metricInterval is how often a preconditioned optimizer is asked for its norm, once the run is under way.
	metricInterval = 8
)

type state struct {
	FirstBatch   int     `json:"first_batch"`
	Slow         float64 `json:"slow"`
	Fast         float64 `json:"fast"`
	Jitter       float64 `json:"jitter"`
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
		Doc:      "Estimates the loss gap from the run's progress, and the gradient's second moment.",
		Provides: []chain.Signal{signals.LossMean, signals.LossGap, signals.SecondMoment},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if s.FirstBatch == 0 {
		*s = state{FirstBatch: o.BatchSize, Slow: o.Loss, Fast: o.Loss, MomentStep: in.Step - 1}
	}
	steps := float64(in.Samples)/float64(o.BatchSize) + 1
	fastWeight := (fastPower + 1) / (steps + fastPower)
	s.Jitter += fastWeight * (math.Abs(o.Loss-s.Fast) - s.Jitter)
	s.Fast += fastWeight * (o.Loss - s.Fast)
	s.Slow += (slowPower + 1) / (steps + slowPower) * (o.Loss - s.Slow)
	out.Set(signals.LossMean, s.Fast)
	out.Set(signals.LossGap, max((s.Slow-s.Fast)/logLag, 3*s.Jitter/math.Sqrt(steps)))

	if second, ok := o.SecondMoment().Get(); ok {
		weight := min(1, float64(in.Step-s.MomentStep)/min(momentWindow, float64(in.Step)/4+1))
		s.SecondMoment += weight * (second - s.SecondMoment)
		s.MomentStep = in.Step
		out.Set(signals.SecondMoment, s.SecondMoment)
	}
	if o.Optimizer.Preconditioned && in.Step+1-s.MomentStep >= min(metricInterval, in.Step/8) {
		out.Measure = chain.MeasureMetric
	}
	return nil
}
