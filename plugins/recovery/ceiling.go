package recovery

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

const (
	// After a collapse the step is at most cut of what it was, and warms up again over warmUpSteps.
	cut, warmUpSteps = 1.0 / 3, 10
	// The ceiling doubles once the run is twice as long, and liftSteps more.
	liftSteps = 100
	// The recent peak of the step size fades by this much a step, unless the loss is suspect.
	peakFading = 0.95
)

// ceiling bounds the step of a run that has collapsed. Its step sizes are those before the warm-up and the decay.
type ceiling struct {
	RecentPeak float64 `json:"recent_peak"`
	// Height was set after Since updates. It is 0 before any collapse.
	Height float64 `json:"height"`
	Since  int64   `json:"since"`
}

func (c *ceiling) lower(step int64) {
	c.Height, c.Since = cut*c.RecentPeak, step
	c.RecentPeak = c.Height
}

func shapeOf(in *chain.Input) float64 {
	if in.Decision.Average.IsSet() {
		return in.Signals.Number(signals.WarmUp).Or(1)
	}
	return in.Signals.Number(signals.WarmUp).Or(1) * in.Signals.Number(signals.Decay).Or(1)
}

// apply also holds the run to the automatic step: the loop's own may be too high by any factor.
func (c *ceiling) apply(in *chain.Input, out *chain.Output, isSuspect bool) {
	step, shape := in.Decision.StepSize, shapeOf(in)
	if c.Height > 0 {
		since := float64(in.Step - c.Since)
		auto := in.Signals.Number(signals.AutoStep).Or(math.Inf(1))
		if in.Decision.Average.IsSet() {
			auto = math.Inf(1) // The scheduler's step is automatic, and in other units.
		}
		peak := min(auto, c.Height*(1+since/float64(c.Since+liftSteps)))
		bound := min(peak*shape*min(1, (since+1)/warmUpSteps), chain.MaxMagnitude)
		step, out.StepSize, out.Reason = min(step, bound), chain.Known(bound), "the run has collapsed at a larger step"
	}
	if !isSuspect {
		c.RecentPeak *= peakFading
	}
	if shape > 0 {
		c.RecentPeak = max(c.RecentPeak, min(step/shape, chain.MaxMagnitude))
	}
}
