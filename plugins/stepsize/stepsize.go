// Package stepsize chooses the step size: automatically, or as the loop's own under a schedule.
package stepsize

import (
	"fmt"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "stepsize"

// Settings configures the plugin. The zero value is the default.
type Settings struct {
	Schedule schedule.Kind `json:"schedule" doc:"constant, harmonic, polynomial or cosine. Default: cosine for the automatic step, constant for the loop's own."`
	Power    float64       `json:"power" doc:"The polynomial schedule's exponent, between 0 and 1. Default 0.5."`
}

type state struct {
	FirstBatch int     `json:"first_batch"`
	SumSq      float64 `json:"sum_sq"`
	Distance   float64 `json:"distance"`
	Level      float64 `json:"level"`
}

// Plugin is the step scheduler.
type Plugin struct {
	chain.JSONState[state]
	settings Settings
	own      bool
}

// New returns the scheduler. With own it follows the loop's own step size.
func New(s Settings, own bool) (*Plugin, error) {
	if s.Schedule == "" {
		s.Schedule = schedule.Cosine
		if own {
			s.Schedule = schedule.Constant
		}
	}
	if s.Power == 0 {
		s.Power = schedule.DefaultPower
	}
	if !(s.Power > 0 && s.Power <= 1) {
		return nil, fmt.Errorf("power is %g; it must be above 0 and at most 1", s.Power)
	}
	if err := s.Schedule.Validate(); err != nil {
		return nil, err
	}
	return &Plugin{settings: s, own: own}, nil
}

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.StepScheduler, StateVersion: 1, FirstMeasure: chain.MeasureWeights,
		Doc:   "Chooses the step size: automatically, or as the loop's own under a schedule.",
		Needs: []chain.Signal{signals.LossGap, signals.SecondMoment},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if s.FirstBatch == 0 {
		s.FirstBatch = o.BatchSize
	}
	step, total := float64(in.Samples)/float64(s.FirstBatch), float64(o.Budget)/float64(s.FirstBatch)
	if o.Budget == 0 {
		total = math.Inf(1)
	}
	decay := p.settings.Schedule.Factor(step, total, p.settings.Power)
	decay = min(1, decay*max(1, float64(o.BatchSize)/float64(s.FirstBatch)))
	if p.own {
		out.StepSize, out.Reason = chain.Known(o.OwnStepSize.Or(0)*decay), "the loop's own step size"
		return nil
	}
	mean := in.Signals.Number(signals.SecondMoment).Or(0)
	second := max(mean, o.SecondMoment().Or(0)/4)
	if second == 0 {
		out.StepSize, out.Reason = chain.Known(0), "the gradient is zero"
		return nil
	}
	s.SumSq += mean
	if s.Distance == 0 {
		s.Distance = 1e-3 * math.Sqrt(o.WeightNormSq.Or(0)+1)
	}
	s.Distance = max(s.Distance, math.Sqrt(o.DistanceSq.Or(0)))
	warmUp := min(1, (step+1)/min(0.05*total, 50))
	if step <= min(0.2*total, 200) {
		s.Level = 1.5 * s.Distance / math.Sqrt(s.SumSq+second)
		if gap := in.Signals.Number(signals.LossGap).Or(0); gap > 0 {
			s.Level = math.Sqrt(s.Level * 5 * gap / second)
		}
		if in.Step < 32 || in.Step%8 == 0 {
			out.Measure = chain.MeasureDistance
		}
	}
	out.StepSize = chain.Known(s.Level * warmUp * decay * mean / second / o.Optimizer.Gain())
	out.Reason = "the automatic step size"
	return nil
}
