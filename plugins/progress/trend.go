package progress

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

const (
	// Two means weigh step t of k by t^(slow−1) and t^(fast−1). The mean of ln(t/k) under t^(p−1) is −1/p, so their
	// difference over logLag is −df/d ln t, which is near the gap itself if that falls as 1/t.
	slow, fast = 4.0, 10.0
	logLag     = 1/slow - 1/fast
	// Under independent noise that difference has differenceVariance/k times the variance of one loss.
	differenceVariance = slow*slow/(2*slow-1) + fast*fast/(2*fast-1) - 2*slow*fast/(slow+fast-1)
)

type trend struct {
	Slow float64 `json:"slow"`
	Fast float64 `json:"fast"`
	// Spread and Variance are about Fast. Nothing is clipped: rare large losses are what makes the gap uncertain.
	Spread   float64 `json:"spread"`
	Variance float64 `json:"variance"`
}

func (t *trend) shift(jump float64) { t.Slow, t.Fast = t.Slow+jump, t.Fast+jump }

func (t *trend) add(loss, steps, growth float64) {
	if t.Variance == 0 {
		// State of version 1 has only the spread.
		t.Variance = math.Pi / 2 * t.Spread * t.Spread
	}
	slowWeight, fastWeight, miss := slow/(steps+slow-1), fast/(steps+fast-1), loss-t.Fast
	t.Spread += fastWeight * (math.Abs(miss)*math.Sqrt(growth) - t.Spread)
	t.Variance += slowWeight * (miss*miss*growth - t.Variance)
	t.Fast += fastWeight * miss
	t.Slow += slowWeight * (loss - t.Slow)
}

func (t *trend) provide(steps, growth float64, out *chain.Output) {
	out.Set(signals.LossMean, t.Fast)
	out.Set(signals.LossSpread, t.Spread/math.Sqrt(growth))
	out.Set(signals.LossSlope, max(0, t.Slow-t.Fast)/logLag)
	out.Set(signals.LossSlopeError, math.Sqrt(differenceVariance*t.Variance/growth/steps)/logLag)
}
