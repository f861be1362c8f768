package progress

import "math"

const (
	// A loss is compared with those from nearestLag to lags steps before it.
	nearestLag, lags = 3, 16
	// Under independent batches the persistence stays below 1 + persistenceError/√steps.
	persistenceError = 2
	// Its peak fades as steps to the power of −excessFading, since a quiet stretch does not reorder the data.
	excessFading = 3
	// A loss has jumped if it is jumpWidths ranges outside the last jumpWindow losses, twice in a row. Their range counts
	// as at least leastJitters.
	jumpWindow, jumpWidths, leastJitters = 6, 3.5, 3
)

// history looks at the latest losses, for what a mean hides: a jump, and wandering.
type history struct {
	// Latest holds them with the newest first, and Count counts all so far.
	Latest [lags]float64 `json:"latest"`
	Count  float64       `json:"count"`
	// Rise is the mean of how far a loss is above earlier ones, and Jitter what independent batches would give for that:
	// half of the mean distance between neighbours. A falling loss only lowers their ratio.
	Rise   float64 `json:"rise"`
	Jitter float64 `json:"jitter"`
	// Excess is the persistence over 1.
	Excess float64 `json:"excess"`
	// Outside is the side on which the last loss was held back, and RoseAt the Count at the latest jump upward.
	Outside float64 `json:"outside"`
	RoseAt  float64 `json:"rose_at"`
}

// add returns the loss to count, and by how much the level has jumped. No update makes such a jump: the data or the
// loss has changed, which is neither progress nor a setback.
func (h *history) add(loss float64, isEarly bool) (counted, jump float64) {
	switch side := h.side(loss, isEarly); {
	case side == 0:
		h.Outside = 0
	case side != h.Outside:
		h.Outside, loss = side, h.Latest[0]
	default:
		h.Outside, jump = 0, loss-h.Latest[0]
		for i := range h.Latest {
			h.Latest[i] += jump
		}
		if side > 0 {
			h.RoseAt = h.Count
		}
	}
	if h.Count >= nearestLag {
		earlier, rise := h.Latest[nearestLag-1:int(min(h.Count, lags))], 0.0
		for _, before := range earlier {
			rise += max(0, loss-before)
		}
		weight := 2 / (h.Count - nearestLag + 2)
		h.Rise += weight * (rise/float64(len(earlier)) - h.Rise)
		h.Jitter += weight * (math.Abs(loss-h.Latest[0])/2 - h.Jitter)
	}
	now := 0.0
	if h.Jitter > 0 {
		now = min(lags, h.Rise/h.Jitter)/(1+persistenceError/math.Sqrt(h.Count)) - 1
	}
	h.Excess = max(0, now, h.Excess*(1-excessFading/(h.Count+excessFading)))
	copy(h.Latest[1:], h.Latest[:])
	h.Latest[0], h.Count = loss, h.Count+1
	return loss, jump
}

// side is 1 or −1 for a loss far above or below the latest ones. Jumps upward that come early, or again and again, are
// wandering.
func (h *history) side(loss float64, isEarly bool) float64 {
	if h.Count < jumpWindow {
		return 0
	}
	low, high := h.Latest[0], h.Latest[0]
	for _, before := range h.Latest[:jumpWindow] {
		low, high = min(low, before), max(high, before)
	}
	switch margin := jumpWidths * max(high-low, leastJitters*h.Jitter); {
	case loss > high+margin && !isEarly && h.Count > 2*h.RoseAt:
		return 1
	case loss < low-margin:
		return -1
	}
	return 0
}

func (h *history) persistence() float64 { return 1 + h.Excess }
