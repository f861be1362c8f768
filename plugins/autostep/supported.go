package autostep

import (
	"math"

	"github.com/estune/estune/pkg/chain"
)

const (
	// The loss's fall from its first value to its recent peak supports gainFactor times itself.
	gainFactor = 3
	// That fall must clear the noise of the last jitterWindow losses, by jitters.
	jitterWindow, jitters = 100, 1.5
	// The top of the loss's range gets the benefit of the doubt, by doubtFactor.
	doubtFactor = 2
	// What one step can do to the weights does not depend on how many follow, so no run counts as over briskLength.
	briskLength = 1000
	// The peak comes down by at least peakFading of its way a step.
	peakFading = 0.2
	// Without a preconditioner, the step of best descent supports this share of itself.
	descentShare = 0.15
)

// record is how the loss stands against its start.
type record struct {
	Losses    float64 `json:"losses"`
	FirstLoss float64 `json:"first_loss"`
	PeakLoss  float64 `json:"peak_loss"`
	// Jitter is the mean of how far a loss is above the one before, LastLoss. A falling loss adds nothing to it.
	Jitter   float64 `json:"jitter"`
	LastLoss float64 `json:"last_loss"`
}

func (r *record) recordLoss(loss float64) {
	if r.Losses++; r.Losses == 1 {
		r.FirstLoss, r.PeakLoss, r.LastLoss = loss, loss, loss
	}
	r.Jitter, r.LastLoss = r.Jitter+(max(0, loss-r.LastLoss)-r.Jitter)/min(r.Losses, jitterWindow), loss
	r.PeakLoss = max(loss, r.PeakLoss+(loss-r.PeakLoss)*max(peakFading, 1/r.Losses))
}

// supported is the allowance by evidence that a step that is far too large cannot forge. Such a step inflates the
// distance, flattens the network, and makes each fall after a rise look like progress.
func (p *Plugin) supported(e *evidence, o *chain.Observation) float64 {
	s := &p.State
	high := doubtFactor * e.high
	plausible := min(usualReach*e.brisk, high)
	if s.isAssumed() && (!s.HasNorm || !o.Optimizer.Preconditioned) {
		// The weights give no scale, so the loss must. On the first step that is its value, the gap if its floor is 0.
		if plausible = high; math.IsInf(high, 1) {
			plausible = math.Abs(o.Loss)
		}
		plausible = max(plausible, usualReach*e.brisk)
	}
	shown := gainFactor * (s.FirstLoss - s.PeakLoss - jitters*s.Jitter)
	if !o.Optimizer.Preconditioned {
		shown = max(shown, descentShare*e.descent)
	}
	return max(plausible, e.trust*shown)
}
