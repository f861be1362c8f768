// Package esfit fits the constants of the Expected Smoothness model to a run's noise samples, as it goes on.
package esfit

import (
	"fmt"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "esfit"

// Settings configures the plugin. The zero value is the default.
type Settings struct {
	Interval int      `json:"interval" doc:"Ask for per-sample or per-part norms every so many steps. By default they are asked for only while nothing else yields noise samples."`
	Memory   int      `json:"memory" doc:"About the most steps that the fit covers. Default 12000."`
	FStar    *float64 `json:"f_star,omitempty" doc:"The lowest value of the loss. By default it is estimated from the run's progress."`
}

const (
	// patience is the number of steps without a sample after which one is asked for, early in a run and later.
	firstPatience = 4
	lastPatience  = 128
	// unanswered is the number of requests after which a loop is taken to have no samples.
	unanswered = 5
)

// State of version 1 has no Monitor, so that starts afresh. The saved signals stand until its first noise sample.
type state struct {
	Monitor es.Monitor `json:"monitor"`
	// Waiting counts the steps since the last sample or request, and Missed the requests before the first sample.
	Waiting int64 `json:"waiting"`
	Missed  int   `json:"missed"`
	// NeedsProbe says that the last request got no norms. A probe compares two whole batches, which any loop has.
	NeedsProbe bool `json:"needs_probe,omitzero"`
	// WentBack says that the signals are still those of weights that the run has left.
	WentBack bool `json:"went_back,omitzero"`
}

// Plugin is the ES fit.
type Plugin struct {
	chain.JSONState[state]
	interval int64
	options  es.Options
}

// New returns the monitor.
func New(s Settings) (*Plugin, error) {
	if s.Interval < 0 || s.Memory < 0 {
		return nil, fmt.Errorf("interval is %d and memory %d; neither can be negative", s.Interval, s.Memory)
	}
	p := &Plugin{interval: int64(s.Interval), options: es.Options{Memory: int64(s.Memory)}}
	if s.FStar != nil {
		fStar := *s.FStar
		if !(math.Abs(fStar) < 1e100) {
			return nil, fmt.Errorf("f_star is %g; it must be a loss that the run could have", fStar)
		}
		p.options.FStar = &fStar
	}
	return p, nil
}

// Spec implements chain.Plugin.
func (p *Plugin) Spec() chain.Spec {
	spec := chain.Spec{
		Name: Name, Role: chain.Monitor, Patient: true, StateVersion: 2,
		Doc:      "Fits A, B and C of the Expected Smoothness model, f* and each term's share of the noise, and estimates the noise scale.",
		Uses:     []chain.Signal{signals.L},
		Provides: es.Signals(),
	}
	if p.interval > 0 {
		spec.FirstMeasure = chain.MeasureNoise
	}
	return spec
}

// Keep implements chain.Rewinder.
func (*Plugin) Keep() {}

// GoBack starts the fit afresh. The samples of a collapse dwarf all others, and a B fitted to them would stop the run.
func (p *Plugin) GoBack() { p.State = state{Missed: p.State.Missed, WentBack: true} }

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s := &p.State
	if s.WentBack {
		s.WentBack = false
		for _, signal := range p.Spec().Provides {
			out.SetValue(signal.(chain.Number), chain.Value{})
		}
	}
	p.request(in, out)
	s.Monitor.Step(in, p.options, out)
	return nil
}

func (p *Plugin) request(in *chain.Input, out *chain.Output) {
	s := &p.State
	asked := in.Requested.Has(chain.MeasureNoise)
	if asked && !in.Noise.IsKnown() && !s.Monitor.Online.IsKnown() && s.Missed < unanswered {
		if s.Missed++; s.Missed == unanswered {
			out.Emit(chain.EventUnavailable, "the loop reports neither per-sample or per-part norms nor probes with two batches, "+
				"so A, B, C and the noise scale are unknown, and the cap takes B as 1")
		}
	}
	if o := &in.Observation; asked {
		s.NeedsProbe = !o.GradVariance.IsKnown() && (o.Parts < 2 || !o.PartNormSq.IsKnown())
	}
	wait := p.interval
	if asked || wait == 0 && in.Noise.IsKnown() {
		s.Waiting = 0
	}
	if wait == 0 {
		if wait = min(lastPatience, firstPatience+in.Step/5); s.NeedsProbe {
			wait = min(lastPatience, firstPatience+in.Step*2/3) // Probes cost too much to add to those for L.
		}
	}
	if s.Waiting++; s.Waiting >= wait {
		if out.Measure = chain.MeasureNoise; s.NeedsProbe {
			out.Measure |= chain.MeasureProbe
		}
	}
}
