package autostep

import (
	"math"

	"github.com/estune/estune/pkg/chain"
)

const (
	// The distance is measured each time the run has grown by 1/distanceDivisor, and at least every maxDistanceGap steps.
	distanceDivisor = 6
	maxDistanceGap  = 100
	// A preconditioner takes time to meet every weight, so the norm is measured over normSteps, for as long as the
	// distance is under nearStart of it.
	normSteps, nearStart = 100, 0.3
	// Weights that are not reported, or are a negligible share of that, count as having assumedNorm. Under a
	// stated preconditioner, whose steps are in the units of one weight, each counts as assumedWeight.
	assumedNorm, assumedWeight, negligible = 3, 0.05, 0.01
	// While the loss falls, this share of a step counts as going the way of the others.
	coherence = 0.15
)

// travel is how far the weights have come, and how large they were.
type travel struct {
	// Distance is the farthest that the weights have been from their start.
	Distance     float64 `json:"distance"`
	HasDistance  bool    `json:"has_distance"`
	DistanceStep int64   `json:"distance_step"`
	// Norm is that of the first weights, as far as the loop has reported it, and Assumed that of usual ones.
	Norm    float64 `json:"norm"`
	HasNorm bool    `json:"has_norm"`
	Assumed float64 `json:"assumed"`
}

func (t *travel) isAssumed() bool { return t.Norm < negligible*t.Assumed }

// scale is the size of the weights.
func (t *travel) scale() float64 {
	if t.isAssumed() {
		return t.Assumed
	}
	return t.Norm
}

// measureTravel takes in what the loop has reported, and returns what to ask of it next.
func (t *travel) measureTravel(in *chain.Input, second float64, isFirst bool) chain.Measure {
	o := &in.Observation
	distanceSq, hasDistance := o.DistanceSq.Get()
	distance := math.Sqrt(distanceSq)
	if hasDistance {
		t.Distance, t.HasDistance = max(t.Distance, distance), true
	}
	if normSq, ok := o.WeightNormSq.Get(); ok && (hasDistance || isFirst) {
		if norm := math.Sqrt(normSq); !t.HasNorm || distance < nearStart*norm {
			t.Norm, t.HasNorm = max(t.Norm, norm-distance), true
		}
	}
	if t.Assumed == 0 {
		if t.Assumed = assumedNorm; o.Optimizer.Preconditioned && !o.Optimizer.Measured {
			t.Assumed = assumedWeight * math.Sqrt(second)
		}
	}
	if in.Step-t.DistanceStep < min(in.Step/distanceDivisor, maxDistanceGap) {
		return 0
	}
	if t.DistanceStep = in.Step; !t.HasNorm || o.Optimizer.Preconditioned && in.Step < normSteps {
		return chain.MeasureDistance | chain.MeasureWeights
	}
	return chain.MeasureDistance
}

// reckonTravel lets the lengths of the steps stand in for a distance that the loop does not report.
func (t *travel) reckonTravel(length float64, isProgress bool) {
	if t.HasDistance {
		return
	}
	if isProgress {
		t.Distance += coherence * length
	}
	t.Distance = min(math.Hypot(t.Distance, length), chain.MaxMagnitude)
}
