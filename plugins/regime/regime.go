// Package regime names the term of the ES model that holds most of the gradient noise.
package regime

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "regime"

type state struct {
	Regime string `json:"regime"`
}

// Plugin is the regime monitor.
type Plugin struct{ chain.JSONState[state] }

// New returns the monitor.
func New() *Plugin { return &Plugin{} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	spec := chain.Spec{
		Name: Name, Role: chain.Monitor, Patient: true, StateVersion: 1,
		Doc:      "Names the term that holds most of the noise: suboptimality, geometry or baseline.",
		Provides: []chain.Signal{signals.Regime},
	}
	for _, share := range signals.Shares {
		spec.Needs = append(spec.Needs, share.Best, share.Low, share.High)
	}
	return spec
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s := &p.State
	if shares, isFitted := es.ReadShares(&in.Signals); isFitted || s.Regime != "" {
		s.Regime = shares.Regime(s.Regime)
		out.SetLabel(signals.Regime, s.Regime)
	}
	return nil
}
