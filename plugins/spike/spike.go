// Package spike skips a step whose gradient or loss is finite but far outside the recent range, before it reaches
// the weights, the optimizer's moments or any estimate.
package spike

import (
	"fmt"
	"math"

	"github.com/estune/estune/pkg/chain"
)

// Name is the plugin's name in a chain.
const Name = "spike"

// Settings configures the plugin. The zero value is the default.
type Settings struct {
	Factor float64 `json:"factor" doc:"A gradient norm this many times the recent one, or a loss this many recent spreads above the mean, is a spike. Default 100."`
}

const (
	defaultFactor = 100
	window        = 50
	// minSteps are seen before anything counts as unusual.
	minSteps = 10
	// maxInRow spikes are skipped; after that the data or the weights have really changed.
	maxInRow = 3
)

type state struct {
	Seen       int     `json:"seen"`
	InRow      int     `json:"in_row"`
	GradNorm   float64 `json:"grad_norm"`
	Loss       float64 `json:"loss"`
	LossSpread float64 `json:"loss_spread"`
}

// Plugin is the spike screen.
type Plugin struct {
	chain.JSONState[state]
	factor float64
}

// New returns the screen.
func New(s Settings) (*Plugin, error) {
	if s.Factor == 0 {
		s.Factor = defaultFactor
	}
	if !(s.Factor > 1) {
		return nil, fmt.Errorf("factor is %g; it must be above 1", s.Factor)
	}
	return &Plugin{factor: s.Factor}, nil
}

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Screen, StateVersion: 1,
		Doc: "Skips a step whose gradient or loss is far outside the recent range.",
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s := &p.State
	norm, loss := math.Sqrt(in.Observation.GradNormSq), in.Observation.Loss
	if reason := p.judge(norm, loss); reason != "" {
		if s.InRow++; s.InRow <= maxInRow {
			out.Skip, out.Reason = true, reason
			return nil
		}
		*s = state{}
		out.Emit("shift", reason+", and has stayed there; it is taken as the new level")
	}
	s.InRow, s.Seen = 0, min(s.Seen+1, window)
	weight := 1 / float64(s.Seen)
	if s.Seen > 1 {
		s.LossSpread += weight * (math.Abs(loss-s.Loss) - s.LossSpread)
	}
	s.GradNorm += weight * (norm - s.GradNorm)
	s.Loss += weight * (loss - s.Loss)
	return nil
}

func (p *Plugin) judge(norm, loss float64) (reason string) {
	switch s := &p.State; {
	case s.Seen < minSteps:
		return ""
	case s.GradNorm > 0 && norm > p.factor*s.GradNorm:
		return "the gradient is far larger than recent ones"
	case s.LossSpread > 0 && loss-s.Loss > p.factor*s.LossSpread:
		return "the loss is far above recent ones"
	}
	return ""
}
