// Package stepcap keeps the step size below 2/(L·B), in the form that the optimizer's momentum gives it.
package stepcap

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "cap"

// margin keeps the step strictly below the cap, as Theorem 1 requires.
const margin = 0.99

// Plugin is the cap.
type Plugin struct{ enforce bool }

// New returns the cap. Unless it is enforced, it is only reported.
func New(enforce bool) *Plugin { return &Plugin{enforce: enforce} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Limit,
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
		return nil
	}
	limit := min(in.Observation.Optimizer.StabilityLimit()/(smoothness*max(1, in.Signals.Number(signals.B).Or(1))), math.MaxFloat64)
	out.Set(signals.StepCap, limit)
	if p.enforce {
		out.StepSize, out.Reason = chain.Known(margin*limit), "the step must stay below 2/(L·B)"
	}
	return nil
}
