// Package guard replaces a loop's own step size if it does harm, or is sure to.
//
// The cap alone cannot: the damage is done between two probes, and a dead network has a small L. A step size that is
// merely above the automatic one is left alone, as good ones often are. If it does harm after all, the recovery plugin
// sees that.
package guard

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "guard"

const (
	// The loop's step is replaced for good at tooHigh times the supported one, or at harmful times if the loss shows harm.
	tooHigh, harmful = 24, 7
	// A verdict of the firstSteps has little evidence, so until settleSteps it is taken back under safeAgain times.
	firstSteps, settleSteps, safeAgain = 4, 10, 10
	// The supported step is averaged in logarithms, with this weight on the newest.
	smoothing = 0.2
	// A peak that the run has borne for provenSteps is not judged again, nor one within provenSlack of it.
	provenSteps, provenSlack = 30, 1.5
	// The replacement follows the loop's schedule once that is under 1/scheduleSlack of its peak.
	scheduleSlack = 2
)

type state struct {
	// Peak is the loop's largest step size, SincePeak counts the steps after it, and Proven is one that the run has borne.
	Peak      float64 `json:"peak"`
	SincePeak int     `json:"since_peak"`
	Proven    float64 `json:"proven"`
	Supported float64 `json:"supported"`
	Harm      harm    `json:"harm"`
	// Overruled is not version 1's "replaced", which a good step size could earn.
	Overruled bool `json:"overruled"`
	IsFinal   bool `json:"is_final"`
}

// Plugin is the guard.
type Plugin struct{ chain.JSONState[state] }

// New returns the guard.
func New() *Plugin { return &Plugin{} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Limit, Patient: true, StateVersion: 2,
		Doc:      "Puts the automatic step size in place of the loop's own if that does harm, or is sure to.",
		Needs:    []chain.Signal{signals.AutoStep, signals.WarmUp, signals.Decay},
		Uses:     []chain.Signal{signals.SupportedStep, signals.LossMean, signals.LossSpread},
		Provides: []chain.Signal{signals.Overruled},
	}
}

// Restore implements chain.Stateful. A run of version 1 has no record of its start, so a peak that it has borne stands.
func (p *Plugin) Restore(version int, data []byte) error {
	var old struct{ Replaced bool }
	err := errors.Join(json.Unmarshal(data, &old), p.JSONState.Restore(version, data))
	if err == nil && version == 1 && !old.Replaced {
		p.State.Proven = p.State.Peak
	}
	return err
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, wanted := &p.State, in.Decision.WantedStepSize
	auto, ok := in.Signals.Number(signals.AutoStep).Get()
	warmUp, autoDecay := in.Signals.Number(signals.WarmUp).Or(1), in.Signals.Number(signals.Decay).Or(1)
	// In a chain that has the guard and chooses the step itself, there is nothing to replace.
	if !ok || wanted == 0 || wanted == auto*warmUp*autoDecay || in.Decision.Average.IsSet() {
		return nil
	}
	if o := in.Observation.Optimizer; o.Measured && o.SteadyGain == 0 {
		return nil // Nothing is known to judge by, as after a return to the first weights.
	}
	if wanted > s.Peak {
		s.Peak, s.SincePeak = wanted, 0
	}
	if now := in.Signals.Number(signals.SupportedStep).Or(auto); s.Supported == 0 || now == 0 {
		s.Supported = max(s.Supported, now)
	} else {
		weight := max(smoothing, 1/float64(in.Step+1))
		s.Supported = math.Pow(s.Supported, 1-weight) * math.Pow(now, weight)
	}
	was := s.Overruled
	limit := min(max(tooHigh*s.Supported, provenSlack*s.Proven), chain.MaxMagnitude)
	if s.Harm.isShown(in) {
		limit = min(limit, harmful*s.Supported)
	}
	if s.Overruled = s.IsFinal || wanted > limit || s.Overruled && wanted > safeAgain*s.Supported; !s.Overruled {
		if was {
			s.Peak = wanted // The run has not borne the peak that was overruled.
		}
		if s.SincePeak = min(s.SincePeak+1, provenSteps); s.SincePeak == provenSteps {
			s.Proven = min(s.Peak, limit)
		}
		out.Set(signals.Overruled, 0)
		// Stated, so that it stays in force should the plugin fail.
		out.StepSize, out.Reason = chain.Known(limit), "the step must stay within reach of the supported one"
		return nil
	}
	if !s.IsFinal && (in.Step >= settleSteps || !was && in.Step >= firstSteps) {
		s.IsFinal = true
		out.Emit(chain.EventOverruled, fmt.Sprintf("the loop's own step size, %.3g, is far above the %.3g that the measurements support, "+
			"so the automatic one takes its place", wanted, s.Supported))
	}
	decay := min(autoDecay, scheduleSlack*(wanted/s.Peak))
	out.Set(signals.Overruled, 1)
	out.StepSize = chain.Known(auto * warmUp * decay)
	out.Reason = "the loop's own step size is far above what the measurements support, so the automatic one is used"
	return nil
}
