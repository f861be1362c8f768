package guard

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

const (
	// The loss shows harm if its mean has given back harmShare of its progress, and half a spread, for harmSteps in a row.
	harmShare, harmSteps = 0.2, 4
	// That counts in the first 1/watchedDivisor of the run, or the first watchedSteps of one of unknown length. Later
	// a rise is more often a restart of the schedule.
	watchedDivisor, watchedSteps = 3, 300
)

// harm follows the loss for a run that gets worse as its step size reaches its peak.
type harm struct {
	HasLoss bool    `json:"has_loss"`
	First   float64 `json:"first"`
	Lowest  float64 `json:"lowest"`
	Steps   int     `json:"steps"`
}

func (h *harm) isShown(in *chain.Input) bool {
	mean, ok := in.Signals.Number(signals.LossMean).Get()
	if budget := in.Observation.Budget; !ok || budget > 0 && in.Samples > budget/watchedDivisor || budget == 0 && in.Step > watchedSteps {
		return false
	}
	if !h.HasLoss {
		*h = harm{HasLoss: true, First: mean, Lowest: mean}
	}
	h.Lowest, h.Steps = min(h.Lowest, mean), h.Steps+1
	spread := in.Signals.Number(signals.LossSpread).Or(0)
	if progress := h.First - h.Lowest; progress < 2*spread || mean-h.Lowest <= harmShare*progress+spread/2 {
		h.Steps = 0
	}
	return h.Steps >= harmSteps
}
