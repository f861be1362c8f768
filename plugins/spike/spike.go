// Package spike skips a step whose gradient or loss is finite but far beyond all that the run has seen, before it
// reaches the weights, the optimizer's moments or any estimate.
//
// The yardstick is the whole run and not its recent part. Once a model fits most of its data, the batches that still
// carry a signal are far above the recent ones, but hardly above those of its first steps.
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
	Factor float64 `json:"factor" doc:"A gradient norm this many times the largest so far, or a loss this many times the range so far above the highest, is a spike. Default 100."`
}

const (
	defaultFactor = 100
	// minSteps are seen before anything counts as unusual.
	minSteps = 10
	// maxInRow spikes are skipped; after that the data or the weights have really changed.
	maxInRow = 3
	// A spike that comes again is part of the data, unless it is over recurring times the threshold.
	recurring = 30
)

type state struct {
	Steps int `json:"steps"`
	InRow int `json:"in_row"`
	// Largest, Highest and Lowest are the extremes of the gradient's norm and the loss, spikes aside.
	Largest float64 `json:"largest"`
	Highest float64 `json:"highest"`
	Lowest  float64 `json:"lowest"`
	// Skipped says that a spike has been.
	Skipped bool `json:"skipped"`
}

// Plugin is the spike screen.
type Plugin struct {
	chain.RewindingState[state]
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
		Name: Name, Role: chain.Screen, Patient: true, StateVersion: 2,
		Doc: "Skips a step whose gradient or loss is far beyond all that the run has seen.",
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s := &p.State
	norm, loss := math.Sqrt(in.Observation.GradNormSq), in.Observation.Loss
	switch excess, reason := p.judge(norm, loss); {
	case excess <= 1:
	case excess <= recurring && s.Skipped:
		s.InRow, out.Outlook = 0, p.outlook()
		return nil
	case s.InRow < maxInRow:
		s.InRow, s.Skipped = s.InRow+1, s.Skipped || excess <= recurring
		out.Skip, out.Reason = true, reason
		return nil
	default:
		out.Emit("shift", reason+", and has stayed there; it is taken as the new level")
	}
	if s.Steps == 0 {
		s.Highest, s.Lowest = loss, loss
	}
	s.InRow, s.Steps = 0, min(s.Steps+1, minSteps)
	s.Largest, s.Highest, s.Lowest = max(s.Largest, norm), max(s.Highest, loss), min(s.Lowest, loss)
	out.Outlook = p.outlook()
	return nil
}

// outlook is where judge would have the next step skipped.
func (p *Plugin) outlook() chain.Outlook {
	s, factor := &p.State, p.factor
	if s.Skipped {
		factor *= recurring
	}
	o := chain.Outlook{MaxLoss: chain.Known(chain.MaxMagnitude)}
	if s.Steps >= minSteps && s.Largest > 0 {
		o.MaxGradNormSq = chain.Known(factor * s.Largest * factor * s.Largest)
	}
	if s.Steps >= minSteps && s.Highest > s.Lowest {
		o.MaxLoss = chain.Known(s.Highest + factor*(s.Highest-s.Lowest))
	}
	return o
}

// judge returns how many times a step is over the threshold.
func (p *Plugin) judge(norm, loss float64) (excess float64, reason string) {
	s := &p.State
	if s.Steps < minSteps {
		return 0, ""
	}
	if s.Largest > 0 {
		excess, reason = norm/s.Largest/p.factor, "the gradient is far larger than any before it"
	}
	if rise := (loss - s.Highest) / (s.Highest - s.Lowest) / p.factor; s.Highest > s.Lowest && rise > max(1, excess) {
		return rise, "the loss is far above any before it"
	}
	return excess, reason
}
