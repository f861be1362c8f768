package report

import (
	"fmt"

	"github.com/estune/estune/pkg/signals"
)

// advice says what follows from the regime for this run.
func (r *run) advice() (f finding, ok bool) {
	fit := r.bestFit()
	left := ""
	if gap, isKnown := fit.gap.Get(); isKnown {
		left = fmt.Sprintf("The loss curve points to about %s still to be gained. ", rounded(gap))
	}
	scale, hasScale := r.noiseScale()
	isNoisy := !hasScale || scale > float64(r.lastBatch)
	switch rise, isOverfitted := r.testLossRise(); {
	case isOverfitted:
		return finding{
			Lead: "Get more data, or regularise.",
			Detail: fmt.Sprintf("The test loss ended %s above its best while the training loss went on falling, "+
				"so what is left to gain is particular to the training set.", rounded(rise)),
		}, true
	case fit.regime == signals.RegimeSuboptimality:
		return finding{Lead: "Train longer.", Detail: left + "The noise will fall with it, so it sets no floor yet."}, true
	case fit.regime == signals.RegimeGeometry && isNoisy:
		return finding{Lead: "Grow the batch.", Detail: "That lowers B and so allows a larger step. A decay gains nothing, as this noise vanishes with the gradient."}, true
	case fit.regime == signals.RegimeGeometry:
		return finding{Lead: "Train longer.", Detail: left + "The batch already outweighs this noise, and it vanishes with the gradient."}, true
	case fit.regime != signals.RegimeBaseline:
		return f, false
	case !r.decayed:
		return finding{Lead: "Decay the step.", Detail: "It ended near its largest, and this noise keeps the loss above its floor in proportion to the step over the batch size."}, true
	case isNoisy:
		return finding{Lead: "In a longer run, grow the batch.", Detail: left + "A decay or an average is in force already, and the noise will not fall much by itself."}, true
	}
	return finding{Lead: "Train longer.", Detail: left + "The noise will stay, but the batch already outweighs it."}, true
}

// testLossRise is how far the test loss ended above its best, and whether that is over a tenth of its fall until then
// though the training loss has fallen since.
func (r *run) testLossRise() (rise float64, isOverfitted bool) {
	tests := r.testLoss.buckets
	if len(tests) == 0 || r.loss.isEmpty() {
		return 0, false
	}
	best := tests[0]
	for _, b := range tests {
		if b.mean < best.mean {
			best = b
		}
	}
	var then bucket
	for _, b := range r.loss.coarse(20) {
		if then.count == 0 || b.first.step <= best.last.step {
			then = b
		}
	}
	rise = tests[len(tests)-1].mean - best.mean
	return rise, rise > (max(tests[0].mean, r.firstLoss)-best.mean)/10 && r.loss.lateMean() < then.mean
}
