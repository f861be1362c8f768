package autostep

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

const (
	// Of a run of known length, the step rises over the first warmUpShare and falls linearly over the last decayShare.
	warmUpShare = 0.1
	decayShare  = 0.4
	// The rise takes at most longestWarmUp steps, as a generous length is often cut short by early stopping.
	longestWarmUp = 400
	// overrunDecay keeps a run that outlasts its stated length learning, without undoing the decay.
	overrunDecay = 0.02

	// A run that may end at any step cannot save its decay for the end. It warms up over openWarmUp steps, and then
	// falls as 1/√(1 + k/openSteps) to openDecay.
	openWarmUp = 15
	openSteps  = 400
	openDecay  = 0.25
)

// phase is where the run stands in its schedule.
type phase struct {
	WarmUp float64 `json:"warm_up"`
	// Overrun says that the run is past its stated length.
	Overrun bool `json:"overrun"`
}

// shape provides the warm-up and the decay. Both count samples, so that batch growth leaves them alone.
func (p *Plugin) shape(in *chain.Input, growth float64, out *chain.Output) {
	s, budget := &p.State, float64(in.Observation.Budget)
	first, samples := float64(s.FirstBatch), float64(in.Samples)
	warmUpSteps, decay := min(warmUpShare*budget/first, longestWarmUp), min(1, (1-samples/budget)/decayShare)
	overrun := budget > 0 && samples >= budget
	switch {
	case budget == 0:
		warmUpSteps, decay = openWarmUp, max(openDecay, 1/math.Sqrt(1+samples/first/openSteps))
	case overrun:
		decay = overrunDecay
		if !s.Overrun {
			out.Emit("overrun", "the run has passed its stated length; the automatic step stays small from here")
		}
	}
	s.Overrun, s.WarmUp = overrun, min(1, s.WarmUp+growth/warmUpSteps)
	if p.without == partWarmUp {
		s.WarmUp = 1
	}
	out.Set(signals.WarmUp, s.WarmUp)
	out.Set(signals.Decay, decay)
}
