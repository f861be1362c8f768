// Package stepsize chooses the step size: automatically, or as the loop's own under a schedule.
package stepsize

import (
	"cmp"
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
	Schedule  schedule.Kind `json:"schedule" doc:"constant, harmonic, polynomial or cosine. By default the automatic step has its own decay, and the loop's own step has none."`
	Power     float64       `json:"power" doc:"The polynomial schedule's exponent, between 0 and 1. Default 0.5."`
	NoAverage bool          `json:"no_average" doc:"Keep the optimizer's momentum and decay the automatic step, in place of averaging the weights. A named schedule does so too."`
}

const (
	howToState = "state it with total_steps, Budget or --steps"
	// Before a measured optimizer's first update, the loop's own step may be ownTrials times its trial step.
	ownTrials = 10
)

type state struct {
	FirstBatch int `json:"first_batch"`
	// Growth is the batch that the chain last asked for, over the first.
	Growth      float64 `json:"growth"`
	IsAveraging bool    `json:"is_averaging,omitzero"`
}

// Plugin is the step scheduler.
type Plugin struct {
	chain.JSONState[state]
	settings Settings
	own      bool
}

// New returns the scheduler. With own it follows the loop's own step size.
func New(s Settings, own bool) (*Plugin, error) {
	s.Power = cmp.Or(s.Power, schedule.DefaultPower)
	if !(s.Power > 0 && s.Power <= 1) {
		return nil, fmt.Errorf("power is %g; it must be above 0 and at most 1", s.Power)
	}
	if err := cmp.Or(s.Schedule, schedule.Constant).Validate(); err != nil {
		return nil, err
	}
	return &Plugin{settings: s, own: own}, nil
}

// Spec implements chain.Plugin.
func (p *Plugin) Spec() chain.Spec {
	spec := chain.Spec{
		Name: Name, Role: chain.StepScheduler, Patient: true, StateVersion: 1,
		Doc: "Chooses the step size: the automatic one or the loop's own, under a schedule.",
	}
	if !p.own {
		spec.Needs = []chain.Signal{signals.AutoStep, signals.WarmUp, signals.Decay}
		spec.Uses = []chain.Signal{signals.Travel}
	}
	return spec
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, o := &p.State, &in.Observation
	if s.FirstBatch == 0 {
		*s = state{FirstBatch: o.BatchSize, Growth: 1}
		if p.own && !o.OwnStepSize.IsKnown() {
			out.Emit(chain.EventUnavailable, "the loop reports no step size of its own, so there is none to follow")
		}
		if p.settings.Schedule == schedule.Cosine && o.Budget == 0 {
			out.Emit(chain.EventUnknownLength, "the cosine schedule stays constant until the length of the run is known; "+howToState)
		}
		if !p.own && p.settings.Schedule == "" && o.Budget == 0 {
			out.Emit(chain.EventUnknownLength, "the step cannot decay for the end of the run until its length is known; "+howToState)
		}
	}
	if out.Outlook.FollowsOwn = p.own; p.own {
		out.StepSize, out.Reason = chain.Known(min(o.OwnStepSize.Or(0)*p.factor(in)*p.batchGain(in), chain.MaxMagnitude)), "the loop's own step size"
		if o.Optimizer.SteadyGain == 0 {
			keepToTrial(ownTrials*o.Optimizer.TrialStep, out)
		}
		return nil
	}
	decay := in.Signals.Number(signals.Decay).Or(1)
	if p.settings.Schedule != "" {
		decay = p.factor(in)
	} else if p.averages(in) {
		decay = p.average(in, out)
	}
	step := in.Signals.Number(signals.AutoStep).Or(0) * in.Signals.Number(signals.WarmUp).Or(1) * decay
	out.StepSize, out.Reason = chain.Known(step), "the automatic step size"
	if o.Optimizer.TrialStep > 0 && !in.Signals.Number(signals.AutoStep).IsKnown() {
		out.StepSize = chain.Known(chain.MaxMagnitude)
	}
	keepToTrial(o.Optimizer.TrialStep, out)
	return nil
}

func keepToTrial(trial float64, out *chain.Output) {
	if trial > 0 && trial < out.StepSize.Or(0) {
		out.StepSize, out.Reason = chain.Known(trial), "too little has been seen of the optimizer's update"
	}
}

// factor counts in batches of the first size, so that growth leaves the schedule's clock alone.
func (p *Plugin) factor(in *chain.Input) float64 {
	first, total := float64(p.State.FirstBatch), math.Inf(1)
	if in.Observation.Budget > 0 {
		total = float64(in.Observation.Budget) / first
	}
	return p.settings.Schedule.Factor(float64(in.Samples)/first, total, p.settings.Power)
}

// batchGain scales the loop's own step to growth that the chain asked for and the loop has followed. The automatic
// step needs none, as it follows the second moment.
func (p *Plugin) batchGain(in *chain.Input) float64 {
	s, o := &p.State, &in.Observation
	gain := max(1, min(s.Growth, float64(o.BatchSize)/float64(s.FirstBatch)))
	if in.Decision.AsksForBatch() {
		s.Growth = float64(in.Decision.BatchSize) / float64(s.FirstBatch)
	}
	if o.Optimizer.Preconditioned {
		// The preconditioner shrinks with the noise, and so supplies the other root.
		return math.Sqrt(gain)
	}
	return gain
}
