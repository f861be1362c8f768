// Package stepcap keeps the step size below 2/(L·B), in the form that the optimizer's momentum gives it.
package stepcap

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "cap"

const (
	// margin keeps the step strictly below the cap, as Theorem 1 requires.
	margin = 0.99
	// A step over nearShare of the cap has L measured each time the run has grown by 1/gapDivisor, within leastGap to
	// longestGap steps.
	nearShare                        = 0.5
	gapDivisor, leastGap, longestGap = 7, 10, 100
	// A step that is untestedRatio times any that has been probed is probed at once, unless it is under farShare of the cap.
	untestedRatio, farShare = 2, 0.1
)

type state struct {
	SinceProbe int `json:"since_probe"`
	// Tested is the largest step that the cap has asked a probe of.
	Tested float64 `json:"tested"`
}

// Plugin is the cap.
type Plugin struct {
	chain.JSONState[state]
	enforce bool
}

// New returns the cap. Unless it is enforced, it is only reported.
func New(enforce bool) *Plugin { return &Plugin{enforce: enforce} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Limit, Patient: true, StateVersion: 1,
		Doc:      "Keeps the step size below 2/(L·B), in its momentum or Adam form where that applies.",
		Needs:    []chain.Signal{signals.L},
		Uses:     []chain.Signal{signals.B},
		Provides: []chain.Signal{signals.StepCap},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	smoothness := in.Signals.Number(signals.L).Or(0)
	if smoothness <= 0 {
		out.SetValue(signals.StepCap, chain.Value{})
		return nil
	}
	b := max(1, in.Signals.Number(signals.B).Or(1))
	limit := min(in.Update().StabilityLimit()/(smoothness*b), chain.MaxMagnitude)
	out.Set(signals.StepCap, limit)
	if !p.enforce {
		return nil
	}
	out.StepSize, out.Reason = chain.Known(margin*limit), "the step must stay below 2/(L·B)"

	s, step := &p.State, min(in.Decision.StepSize, limit)
	gap := int(max(leastGap, min(longestGap, in.Step/gapDivisor)))
	if s.SinceProbe = min(s.SinceProbe+1, gap); in.Requested.Has(chain.MeasureProbe) {
		s.SinceProbe = 1
	}
	if step > max(untestedRatio*s.Tested, farShare*limit) || step > nearShare*limit && s.SinceProbe == gap {
		s.Tested, out.Measure = max(s.Tested, step), chain.MeasureProbe
	}
	return nil
}
