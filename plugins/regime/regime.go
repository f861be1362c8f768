// Package regime names the term of the ES model that holds most of the gradient noise.
package regime

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "regime"

const (
	// A new regime must hold for a quarter of the steps before it, within these limits. That spans two fits or more.
	shortestDwell = 24
	longestDwell  = 500
	// interval is the number of steps between two looks at the fit.
	interval = 4
	// In the first earlySteps the loss has hardly moved, so f* is put too high and the upper limits rule nothing out.
	earlySteps = 200
)

type state struct {
	Regime string `json:"regime"`
	// Candidate has differed from Regime since the step Since.
	Candidate string `json:"candidate"`
	Since     int64  `json:"since"`
}

// Plugin is the regime monitor.
type Plugin struct{ chain.JSONState[state] }

// New returns the monitor.
func New() *Plugin { return &Plugin{} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Monitor, StateVersion: 1,
		Doc: "Names the term that holds most of the noise: suboptimality, geometry or baseline.",
		Needs: []chain.Signal{
			signals.A, signals.ALow, signals.AHigh, signals.B, signals.BFit, signals.BHigh, signals.C, signals.CLow, signals.CHigh,
			signals.FStar, signals.FullGradNormSq, signals.LossMean,
		},
		Provides: []chain.Signal{signals.Regime},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s := &p.State
	if s.Regime == "" {
		if in.Signals.Number(signals.C).IsKnown() {
			s.Regime = signals.RegimeUndetermined
			out.SetLabel(signals.Regime, s.Regime)
		}
		return nil
	}
	if in.Step%interval != 0 {
		return nil
	}
	switch now := classify(in, s.Regime); {
	case now != s.Candidate:
		s.Candidate, s.Since = now, in.Step
	case now != s.Regime && in.Step-s.Since >= min(longestDwell, max(shortestDwell, s.Since/4)):
		s.Regime = now
		out.SetLabel(signals.Regime, now)
	}
	return nil
}

func classify(in *chain.Input, current string) string {
	read := func(s chain.Number) float64 { return in.Signals.Number(s).Or(0) }
	// An upper limit is absent while the data set none.
	upper := func(s chain.Number) float64 { return in.Signals.Number(s).Or(math.MaxFloat64) }
	fit := es.Fit{
		Best:  es.Constants{A: read(signals.A), B: read(signals.BFit), C: read(signals.C)},
		Low:   es.Constants{A: read(signals.ALow), B: read(signals.B), C: read(signals.CLow)},
		High:  es.Constants{A: upper(signals.AHigh), B: upper(signals.BHigh), C: upper(signals.CHigh)},
		FStar: read(signals.FStar),
	}
	if in.Step < earlySteps {
		fit.High = es.Constants{A: math.MaxFloat64, B: math.MaxFloat64, C: math.MaxFloat64}
	}
	return fit.Regime(read(signals.LossMean), read(signals.FullGradNormSq), current)
}
