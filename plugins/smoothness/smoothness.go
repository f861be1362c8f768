// Package smoothness estimates L, the curvature along recent updates, from probes.
package smoothness

import (
	"fmt"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "smoothness"

// Settings configures the plugin. The zero value is the default.
type Settings struct {
	Interval int `json:"interval" doc:"The most steps between two probes. Default 100."`
}

const (
	defaultInterval = 100
	window          = 5
	// unanswered is the number of requests after which a loop is taken to have no probes.
	unanswered = 7
	// The gap before a probe is gapShare of the steps so far and at least leastGap, so that a short run has few. One
	// with less than endShare of a gap to go has no use for another.
	gapShare, leastGap, endShare = 0.6, 3, 0.6
)

type state struct {
	L       float64 `json:"L"`
	Probes  int     `json:"probes"`
	Waiting int64   `json:"waiting"`
	Missed  int     `json:"missed"`
	// Age counts the steps behind L. It goes back with the weights, so that the probes close up again.
	Age float64 `json:"age"`
}

// Plugin is the smoothness monitor.
type Plugin struct {
	chain.RewindingState[state]
	interval int64
}

// New returns the monitor.
func New(s Settings) (*Plugin, error) {
	if s.Interval < 0 {
		return nil, fmt.Errorf("interval is %d; it must be positive", s.Interval)
	}
	if s.Interval == 0 {
		s.Interval = defaultInterval
	}
	return &Plugin{interval: int64(s.Interval)}, nil
}

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Monitor, Patient: true, StateVersion: 1,
		Doc:      "Estimates L, the curvature along recent updates, from probes.",
		Provides: []chain.Signal{signals.L},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s, probe := &p.State, in.Observation.Probe
	if curvature := math.Abs(probe.Curvature) / probe.StepNormSq; curvature > 0 && curvature <= math.MaxFloat64 {
		s.Probes = min(s.Probes+1, window)
		s.L += (curvature - s.L) / float64(s.Probes)
	} else if in.Requested.Has(chain.MeasureProbe) && s.Probes == 0 {
		if s.Missed++; s.Missed == unanswered {
			out.Emit(chain.EventUnavailable, "the loop has answered no probe, so L is unknown and the step has no cap")
		}
	}
	// Set anew on every step, as the estimate may have gone back with the weights.
	if s.Probes > 0 {
		out.Set(signals.L, s.L)
	} else {
		out.SetValue(signals.L, chain.Value{})
	}
	if in.Requested.Has(chain.MeasureProbe) {
		s.Waiting = 0
	}
	if s.Waiting++; p.isDue(in) {
		out.Measure = chain.MeasureProbe
	}
	s.Age++
	return nil
}

func (p *Plugin) isDue(in *chain.Input) bool {
	s, o := &p.State, &in.Observation
	gap := gapShare * s.Age
	if s.Probes > 0 {
		gap = max(gap, leastGap)
	}
	gap = min(gap, float64(p.interval))
	left := float64(o.Budget-in.Samples) / float64(o.BatchSize)
	return s.Waiting >= int64(gap) && (left <= 0 || left >= endShare*gap)
}
