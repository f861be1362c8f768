package autostep

import (
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// The constants were chosen on the benchmark's open tasks and on generated ones, never on those set aside.
const (
	// The loss speaks for gapFactor times the gap, from errorsBelow standard errors under it to errorsAbove over it.
	gapFactor, errorsBelow, errorsAbove = 6, 1, 0.8
	// A preconditioner moves every weight, and bears a share of that: the second if it is measured.
	preconditionedShare, measuredShare = 0.48, 0.68

	// L along the step is far below the largest curvature, so only this share of the step of best descent is safe.
	// A measured optimizer starts too slowly with less than all of it.
	descentFactor = 0.5
	// A step that is too large makes a G of its own. So the noisier the gradient, the less may the floor be above overLoss
	// times the top of the loss's range.
	overLoss = 2

	// Where the loss cannot tell, the allowance is usualReach times the distance's. It stays between the other two.
	leastReach, usualReach, mostReach = 0.2, 1.1, 2.2
	// The distance is spread over at least horizonShare of the run. Without one, a run counts as openLength steps long.
	horizonShare, openLength = 0.2, 400
	// A run may always cover normShare of its first weights' norm, so that a low start does not keep itself low.
	normShare = 0.6
	// Weights may be good already, so without proof that is spread over at least cautiousLength steps.
	cautiousLength = 700

	// Batches that are not independent make the loss and the distance overstate what the weights have gained. Both
	// count as the persistence to the power of −distrust.
	distrust = 5
)

// evidence is what speaks for one allowance or another. Each is a value of η·E‖g‖², for the step size of plain SGD.
type evidence struct {
	// low and high are the range of Polyak's step δ/E‖g‖², the best where the ES model's A term holds the noise.
	low, high float64
	// descent is G/L, from the step that gains most in one update. As a rule that step shrinks toward zero, but nothing
	// is won by going under it, and it finds the way off a plateau, where the loss says nothing yet.
	// floor is the share of it that the step takes.
	descent, floor float64
	// travelled and start are from D/√(k·E‖g‖²), the step that minimises the convex bound for a distance D: that of the
	// run so far, and a share of the first weights' norm over the whole run.
	travelled, start float64
	// cautious is start for a run of at least cautiousLength steps.
	cautious float64
	// brisk is start for a run of at most briskLength steps.
	brisk float64
	trust float64
}

func (p *Plugin) gather(in *chain.Input, second, growth float64) evidence {
	s, o := &p.State, &in.Observation
	e := evidence{high: math.Inf(1), trust: 1}
	if p.without != partPersistence {
		e.trust = math.Pow(max(1, in.Signals.Number(signals.Persistence).Or(1)), -distrust)
	}
	if gap, err := in.Signals.Number(signals.LossSlope).Or(0), in.Signals.Number(signals.LossSlopeError).Or(0); gap+err > 0 && p.without != partGap {
		factor := float64(gapFactor)
		if o.Optimizer.Preconditioned && p.without != partOptimizer {
			if factor = gapFactor * preconditionedShare; o.Optimizer.Measured {
				factor = gapFactor * measuredShare
			}
		}
		if p.without == partSpread {
			err = 0
		}
		e.low, e.high = factor*(gap-errorsBelow*err), factor*(gap+errorsAbove*err)
	}
	noiseScale, isFitted := in.Signals.Number(signals.NoiseScale).Get()
	if smoothness := in.Signals.Number(signals.L).Or(0); isFitted && smoothness > 0 && p.without != partNoise {
		signalShare := 1 / (1 + max(0, noiseScale)/float64(o.BatchSize))
		e.descent = min(signalShare*in.Signals.Number(signals.SecondMoment).Or(0)/smoothness, chain.MaxMagnitude)
		if e.floor = e.descent; !o.Optimizer.Measured {
			e.floor *= descentFactor
		}
		e.floor = min(e.floor, max(overLoss*e.high, signalShare*e.floor))
	}

	length := float64(openLength)
	if o.Budget > 0 {
		length = float64(o.Budget) / float64(s.FirstBatch)
	}
	perDistance := second * math.Sqrt(growth/max(second, in.Signals.Number(signals.LongSecondMoment).Or(0)))
	e.travelled = e.trust * s.Distance * perDistance / math.Sqrt(max(s.Steps, horizonShare*length))
	e.start = normShare * s.scale() * perDistance / math.Sqrt(max(s.Steps, length))
	e.cautious = e.start * math.Sqrt(max(s.Steps, length)/max(s.Steps, length, cautiousLength))
	size := s.scale()
	if o.Optimizer.Preconditioned && !o.Optimizer.Measured {
		// Weights that start small have far to grow, and a preconditioner's step sizes are for those that they will have.
		size = max(size, s.Assumed/2)
	}
	e.brisk = normShare * size * perDistance / math.Sqrt(min(length, briskLength))
	return e
}

// proven is the allowance that the run has shown that it can use.
func (e *evidence) proven() float64 { return e.trust * max(e.low, e.floor) }

func (e *evidence) allowance(isBounded bool) float64 {
	reach := max(e.travelled, e.start)
	allowance := max(e.proven(), min(usualReach*max(e.travelled, e.cautious), e.high))
	if !isBounded {
		return allowance
	}
	return min(max(allowance, leastReach*e.travelled), mostReach*reach)
}
