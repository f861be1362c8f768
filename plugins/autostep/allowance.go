package autostep

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// The factors are about what the benchmark's tasks show at their best rates. The weights and the other
// constants were chosen on those tasks too, never on the held-out ones.
const (
	distanceFactor, distanceWeight = 1.25, 0.45
	gapFactor, gapWeight           = 4, 0.25
	spreadFactor, spreadWeight     = 4, 0.3
	// A longer run resolves finer differences of the loss, so after spreadSteps the spread fades as 1/√steps.
	spreadSteps = 1000
	// A gap under gapResolution·spread/√steps cannot be told from none, and counts as that much.
	gapResolution = 3

	// E‖g‖²/‖∇f‖² is usualNoise in a typical run. Beyond maxNoise it is too poorly measured to say more.
	usualNoise, maxNoise, noisePower = 4, 10, 0.25

	// Momentum averages out the sharp directions and bears more; a preconditioner moves every weight and bears less.
	momentumFactor, preconditionedFactor = 1.3, 0.8
)

// geometricMean sums in logarithms, and leaves out estimates that say nothing.
type geometricMean struct{ logSum, weight float64 }

func (m *geometricMean) add(estimate, weight float64) {
	if estimate > 0 {
		m.logSum, m.weight = m.logSum+weight*math.Log(estimate), m.weight+weight
	}
}

// logAllowance is this step's estimate of ln(η·E‖g‖²), for the step size of plain SGD.
func (p *Plugin) logAllowance(in *chain.Input, second, growth float64) (float64, bool) {
	s := &p.State
	var mean geometricMean
	spread := in.Signals.Number(signals.LossSpread).Or(0) * math.Sqrt(growth)
	if p.without != partGap {
		// Polyak's step, δ/E‖g‖², which is the best where the ES model's A term holds the noise.
		mean.add(gapFactor*max(in.Signals.Number(signals.LossGap).Or(0), gapResolution*spread/math.Sqrt(s.Steps)), gapWeight)
	}
	if p.without != partSpread {
		// How much the loss differs between batches is a scale that a floor under the loss does not hide.
		mean.add(spreadFactor*spread/math.Sqrt(max(1, s.Steps/spreadSteps)), spreadWeight)
	}
	if s.HasDistance || s.Steps == growth {
		// The step D/√(k·E‖g‖²), which minimises the convex bound for the distance D travelled so far.
		mean.add(distanceFactor*s.Distance*math.Sqrt(second*growth/s.Steps), distanceWeight)
	}
	if mean.weight == 0 {
		return 0, false
	}
	return mean.logSum/mean.weight + p.logNoiseFactor(in) + math.Log(p.optimizerFactor(in.Observation.Optimizer)), true
}

func (p *Plugin) logNoiseFactor(in *chain.Input) float64 {
	noiseScale, ok := in.Signals.Number(signals.NoiseScale).Get()
	if !ok || p.without == partNoise {
		return 0
	}
	return noisePower * math.Log(min(1+max(0, noiseScale)/float64(p.State.FirstBatch), maxNoise)/usualNoise)
}

func (p *Plugin) optimizerFactor(o chain.Optimizer) float64 {
	switch {
	case p.without == partOptimizer:
		return 1
	case o.Preconditioned:
		return preconditionedFactor
	case o.Momentum > 0:
		return momentumFactor
	}
	return 1
}
