package report

import (
	"math"
	"slices"
)

const (
	// logRatio is the ratio of the largest value to the smallest from which an axis is logarithmic.
	logRatio = 8
	// secondaryReach is the factor by which a secondary trace may widen a logarithmic axis at each end, and
	// linearReach the same for a linear one.
	secondaryReach = 30
	linearReach    = 3
)

// extent is the range of some values.
type extent struct {
	low, high float64
	// positive holds the values above 0.
	positive []float64
}

func (ch *chart) extentOf(secondary bool) extent {
	e := extent{low: math.Inf(1), high: math.Inf(-1)}
	for _, t := range ch.traces {
		for _, s := range []*series{t.series, t.upper} {
			if s == nil || t.secondary != secondary {
				continue
			}
			for _, b := range s.buckets {
				if secondary && b.max >= hugeValue {
					continue
				}
				e.low, e.high = min(e.low, b.min), max(e.high, b.max)
				for _, x := range [...]float64{b.min, b.max} {
					if x > 0 {
						e.positive = append(e.positive, x)
					}
				}
			}
		}
	}
	slices.Sort(e.positive)
	return e
}

// floor is where a logarithmic axis ends. A schedule that decays to 0 must not squeeze all else into a corner.
func (e extent) floor() float64 {
	return max(e.positive[0], e.positive[len(e.positive)/20]/secondaryReach)
}

// valueAxis holds every peak of the chart's main traces.
func (ch *chart) valueAxis() axis {
	const margin = 0.05
	main, other := ch.extentOf(false), ch.extentOf(true)
	if main.low > main.high {
		main = other
	}
	if ch.reference != 0 {
		main.low, main.high = min(main.low, ch.reference), max(main.high, ch.reference)
	}
	if ch.percent || len(main.positive) == 0 || (!ch.alwaysLog && (main.low < 0 || main.high < logRatio*main.positive[0])) {
		reach := linearReach * max(math.Abs(main.low), math.Abs(main.high))
		if reach == 0 {
			reach = hugeValue
		}
		return newAxis(min(main.low, max(other.low, -reach)), max(main.high, min(other.high, reach)), false, margin)
	}
	low, high := main.floor(), main.high
	if ch.reference != 0 {
		low = min(low, ch.reference)
	}
	if len(other.positive) > 0 {
		low, high = min(low, max(other.floor(), low/secondaryReach)), max(high, min(other.high, high*secondaryReach))
	}
	if main.low <= 0 {
		low /= 3 // Zeros lie on the axis, apart from the smallest values.
	}
	return newAxis(low, high, true, margin)
}
