// Package progress estimates the running terms of the ES model that need no probe: the loss gap f − f* with its error,
// and the second moment E‖g‖². It reads only differences of the loss, so a constant added to it changes nothing.
package progress

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "progress"

// state holds spreads and moments as they would be at the first batch size, so that they follow a change of the batch
// at once.
type state struct {
	FirstBatch int `json:"first_batch"`
	trend
	history
	moments
}

// Plugin is the progress monitor.
type Plugin struct{ chain.RewindingState[state] }

// New returns the monitor.
func New() *Plugin { return &Plugin{} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Monitor, Patient: true, StateVersion: 2, FirstMeasure: chain.MeasureMetric,
		Doc: "Estimates how fast the loss falls, how it scatters and wanders, and the gradient's second moment.",
		Provides: []chain.Signal{
			signals.LossMean, signals.LossSlope, signals.LossSlopeError, signals.LossSpread, signals.Persistence,
			signals.SecondMoment, signals.LongSecondMoment,
		},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if s.FirstBatch == 0 {
		*s = state{FirstBatch: o.BatchSize, trend: trend{Slow: o.Loss, Fast: o.Loss}}
	}
	growth := float64(o.BatchSize) / float64(s.FirstBatch)
	steps := float64(in.Samples)/float64(o.BatchSize) + 1

	loss, jump := s.history.add(o.Loss, in.IsEarly())
	s.shift(jump)
	s.trend.add(loss, steps, growth)
	s.trend.provide(steps, growth, out)
	out.Set(signals.Persistence, s.persistence())

	s.moments.add(in, growth)
	s.moments.provide(in, growth, out)
	return nil
}
