// Package guard keeps a loop's own step size from ruining the run.
//
// The cap alone cannot: the damage is done between two probes, and a dead network has a small L. The guard compares
// the loop's step with the automatic one on every step, and puts the automatic one in its place while it is far above.
package guard

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "guard"

const (
	// The loop's step is replaced at tooHigh times the automatic one, and restored once its peak is under safeAgain times.
	tooHigh   = 5
	safeAgain = 3
	// The automatic step starts low on purpose, so a verdict of the first settleSteps holds for its own step only.
	settleSteps = 20
	// A rising step is judged against a warm-up that starts at minWarmUp and is warmUpLead times as fast as the
	// automatic one, so that a step that is heading too high is caught before it gets there.
	minWarmUp, warmUpLead = 0.35, 2
	// The replacement follows the loop's schedule once that is under 1/scheduleSlack of its peak.
	scheduleSlack = 2
)

type state struct {
	Peak     float64 `json:"peak"`
	Replaced bool    `json:"replaced"`
}

// Plugin is the guard.
type Plugin struct{ chain.JSONState[state] }

// New returns the guard.
func New() *Plugin { return &Plugin{} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Limit, StateVersion: 1,
		Doc:   "Puts the automatic step size in place of the loop's own while that is far too large.",
		Needs: []chain.Signal{signals.AutoStep, signals.WarmUp, signals.Decay},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, wanted := &p.State, in.Decision.WantedStepSize
	auto, ok := in.Signals.Number(signals.AutoStep).Get()
	if !ok || wanted == 0 {
		return nil
	}
	warmUp, reference := in.Signals.Number(signals.WarmUp).Or(1), auto
	if s.Peak > 0 && wanted > s.Peak {
		reference *= max(minWarmUp, min(1, warmUpLead*warmUp))
	}
	s.Peak = max(s.Peak, wanted)
	switch {
	case wanted > tooHigh*reference:
		s.Replaced = true
	case s.Peak < safeAgain*reference, in.Step < settleSteps:
		s.Replaced = false
	}
	if !s.Replaced {
		// Stated, so that it stays in force should the plugin fail.
		out.StepSize, out.Reason = chain.Known(tooHigh*auto), "the step must stay within reach of the automatic one"
		return nil
	}
	decay := min(in.Signals.Number(signals.Decay).Or(1), scheduleSlack*(wanted/s.Peak))
	out.StepSize = chain.Known(auto * warmUp * decay)
	out.Reason = "the loop's own step size is far above what the measurements support, so the automatic one is used"
	return nil
}
