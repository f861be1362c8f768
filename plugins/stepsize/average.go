package stepsize

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// This is Schedule-Free's update (Defazio et al., 2024), written for the weights at which the gradient is taken. They
// lie between an unseen point that takes long steps and that point's average.
const (
	// Averaging starts once the run is on course to move the weights by leastTravel of their norm. Weights that stay
	// nearer, as pretrained ones do, gain nothing from it.
	leastTravel = 0.3
	// The unseen point takes boost times the automatic step, and its average weighs step t by t^(recency−1).
	boost, recency = 2.5, 1.75
	// The weights are a share of the way from the average to that point. It falls as 1/√(1 + k/shareSteps), from
	// firstShare to lastShare, so that they hold less of the noise.
	firstShare, lastShare, shareSteps = 0.25, 0.05, 400
	// A run that may end at any step is judged by its weights and not their average, so it takes openCaution of both the
	// boost and the share.
	openCaution = 0.8
	// The average lags, which is a warm-up in itself, so that of a run of known length goes haste times as fast.
	haste = 2
	// They are put on the average for the last landingRoot·√N of N updates, at most longestLanding, in which running
	// statistics catch up with them. Those updates take landedShare of their step.
	landingRoot, longestLanding, landedShare = 0.6, 50, 0.05
)

// averages says whether the automatic step is averaged. Once the final decay has begun, it is too late to start.
func (p *Plugin) averages(in *chain.Input) bool {
	o := &in.Observation
	if !o.CanAverage || o.Optimizer.Measured || p.settings.NoAverage {
		return false
	}
	if in.Signals.Number(signals.Travel).Or(0) >= leastTravel && (o.Budget == 0 || in.Signals.Number(signals.Decay).Or(1) == 1) {
		p.State.IsAveraging = true
	}
	return p.State.IsAveraging
}

// average sets how the update is averaged, and returns the factor that takes the place of the automatic step's decay.
func (p *Plugin) average(in *chain.Input, out *chain.Output) (factor float64) {
	o := &in.Observation
	// An epoch's short last batch must not stretch what is left.
	size, samples, budget := float64(max(o.BatchSize, p.State.FirstBatch)), float64(in.Samples), float64(o.Budget)
	share := max(lastShare, firstShare/math.Sqrt(1+samples/float64(p.State.FirstBatch)/shareSteps))
	factor = boost * share * o.Optimizer.Gain()
	if budget == 0 {
		share, factor = openCaution*share, openCaution*openCaution*factor
	} else {
		left, landing := (budget-samples)/size, max(1, min(landingRoot*math.Sqrt(budget/size), longestLanding))
		if left <= landing {
			out.Average = chain.Average{Push: -1, Fade: 1}
			return landedShare * factor
		}
		out.Outlook.Wait = left-1 <= landing
		factor *= min(haste, 1/in.Signals.Number(signals.WarmUp).Or(1))
	}
	fade := recency / (samples/size + recency)
	out.Average = chain.Average{Push: min(1, (1/share-1)*fade), Fade: fade}
	return factor
}
