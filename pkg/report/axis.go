package report

import (
	"math"
	"strconv"
)

// axis maps values to a share of a chart's width or height.
type axis struct {
	low, high float64
	log       bool
}

// hugeValue bounds what an axis shows, so that its arithmetic cannot overflow.
const hugeValue = 1e300

// newAxis spans low to high, with a margin as a share of that span at each end.
func newAxis(low, high float64, log bool, margin float64) axis {
	a := axis{log: log}
	a.low, a.high = a.transform(low), a.transform(high)
	span := a.high - a.low
	if !(span > 1e-9*math.Abs(a.high)) || span < 1/hugeValue {
		span, margin = max(math.Abs(a.high), 1), 0.1
	}
	a.low, a.high = a.low-margin*span, a.high+margin*span
	return a
}

func (a axis) transform(x float64) float64 {
	if a.log {
		return math.Log10(min(max(x, 1/hugeValue), hugeValue))
	}
	return min(max(x, -hugeValue), hugeValue)
}

// share is between 0 and 1. What lies beyond the axis is put at its end.
func (a axis) share(x float64) float64 {
	return min(max((a.transform(x)-a.low)/(a.high-a.low), 0), 1)
}

// ticks returns up to about six round values.
func (a axis) ticks() (values []float64) {
	if !a.log {
		return linearTicks(a.low, a.high)
	}
	decades := a.high - a.low
	if decades < 1 {
		return linearTicks(math.Pow(10, a.low), math.Pow(10, a.high))
	}
	multiples := []float64{1}
	if decades < 2 {
		multiples = []float64{1, 2, 5}
	} else if decades < 3 {
		multiples = []float64{1, 3}
	}
	stride := math.Ceil(decades / 7)
	for power := math.Floor(a.low/stride) * stride; power <= a.high; power += stride {
		for _, m := range multiples {
			if at := power + math.Log10(m); at >= a.low && at <= a.high && math.Abs(at) < 300 {
				values = append(values, m*math.Pow(10, power))
			}
		}
	}
	return values
}

func linearTicks(low, high float64) (values []float64) {
	unit := math.Pow(10, math.Floor(math.Log10((high-low)/6)))
	for _, m := range []float64{1, 2, 5, 10} {
		if stride := m * unit; (high-low)/stride <= 6 {
			for i := math.Ceil(low / stride); i*stride <= high; i++ {
				values = append(values, i*stride+0) // Adding 0 turns −0 into 0.
			}
			break
		}
	}
	return values
}

// tickLabel writes a round value briefly: 0.002, 1e-5, 250, 12k, 1.5M.
func tickLabel(x float64) string {
	short := func(x float64) string { return tidyExponent(strconv.FormatFloat(x, 'g', 10, 64)) }
	switch size := math.Abs(x); {
	case size == 0:
		return "0"
	case size < 1e-3 || size >= 1e9:
		exact, _ := strconv.ParseFloat(short(x), 64)
		return tidyExponent(strconv.FormatFloat(exact, 'e', -1, 64))
	case size >= 1e6:
		return short(x/1e6) + "M"
	case size >= 1e4:
		return short(x/1e3) + "k"
	}
	return short(x)
}
