package es

import "math"

// Range is an estimate with its 90% interval.
type Range struct {
	Best float64 `json:"best"`
	Low  float64 `json:"low"`
	High float64 `json:"high"`
}

// Exactly is a number that is not in doubt.
func Exactly(x float64) Range { return Range{x, x, x} }

// normal90 is the number of standard errors on either side of a 90% interval.
const normal90 = 1.645

// Error is the standard error that the interval amounts to.
func (r Range) Error() float64 { return (r.High - r.Low) / (2 * normal90) }

// upTo keeps all of r between 0 and most.
func (r Range) upTo(most float64) Range {
	clamp := func(x float64) float64 { return max(0, min(most, x)) }
	return Range{Best: clamp(r.Best), Low: clamp(r.Low), High: clamp(r.High)}
}

// curve keeps the last three quarters of the loss curve, and extrapolates it to f*.
type curve struct {
	// Stretches has the newest first. That one is still being filled.
	Stretches [curveStretches]stretch `json:"stretches"`
	// Start counts the samples at the first loss, and Opened those at which the newest stretch began.
	Start  float64 `json:"start"`
	Opened float64 `json:"opened"`
	Last   float64 `json:"last"`
	// Negative says that some loss was, so that 0 is no floor.
	Negative bool `json:"negative,omitzero"`
}

// clock is how far a run has come. Path is the sum of its step sizes, which is the measure once the step has decayed: a
// loss that levels off for that reason has not reached its floor.
type clock struct {
	Samples float64 `json:"t"`
	Path    float64 `json:"path"`
}

// stretch holds means over neighbouring steps. Variance is that of one batch's loss.
type stretch struct {
	clock
	Loss     float64 `json:"f"`
	Variance float64 `json:"v"`
	Count    float64 `json:"n"`
}

const (
	curveStretches  = 16
	stretchGrowth   = 1.09
	fewestStretches = 4
	// No shape describes a real curve to better than misshape of its height.
	misshape = 0.05
	// No stretch counts as earlier than earliest of the run, where the steepest shape would overflow.
	earliest = 0.01
	// The step has decayed when it is under decayed of its largest.
	decayed = 0.75
)

// add takes a loss. If it isExact, it has no batch's error.
func (c *curve) add(at clock, loss float64, isExact bool) {
	open, time := &c.Stretches[0], at.Samples
	if open.Count == 0 {
		c.Start, c.Opened, c.Last = time, time, loss
	} else if time-c.Start >= stretchGrowth*(c.Opened-c.Start) {
		copy(c.Stretches[1:], c.Stretches[:])
		*open, c.Opened = stretch{Variance: open.Variance}, time
	}
	open.Count++
	open.Samples += (time - open.Samples) / open.Count
	open.Path += (at.Path - open.Path) / open.Count
	open.Loss += (loss - open.Loss) / open.Count
	if change := loss - c.Last; !isExact {
		// The stretch before counts as two steps, as a short one can come out flat by chance.
		open.Variance += (min(change*change/2, largest) - open.Variance) / (open.Count + 2)
	}
	c.Last, c.Negative = loss, c.Negative || loss < 0
}

// swing returns the highest stretch over the lowest, and the earliest over the given level.
func (c *curve) swing(level float64) (swing, fall float64) {
	lowest, highest := level, level
	for _, s := range c.Stretches {
		if s.Count > 0 {
			lowest, highest, fall = min(lowest, s.Loss), max(highest, s.Loss), s.Loss/level
		}
	}
	return highest / lowest, fall
}

// most is the largest that the gap can be.
func (c *curve) most(loss float64) float64 {
	if c.Negative {
		return largest
	}
	return loss
}

// isDecayed reports whether the step is well under what it has been.
func (c *curve) isDecayed() bool {
	pace := func(i int) float64 {
		later, earlier := &c.Stretches[i], &c.Stretches[i+1]
		return (later.Path - earlier.Path) / (later.Samples - earlier.Samples)
	}
	for i := 1; i < curveStretches-1 && c.Stretches[curveStretches-1].Path > 0; i++ {
		if pace(0) < decayed*pace(i) {
			return true
		}
	}
	return false
}

// gap is f − f* at the recent loss, from the curve's shape alone.
func (c *curve) gap(loss float64, fStar *float64) Range {
	if fStar != nil {
		return Exactly(max(0, loss-*fStar))
	}
	isDecayed := c.isDecayed()
	end, isKnown := c.extrapolate(isDecayed)
	if !isKnown {
		return Range{High: largest}
	}
	// A loss that falls by orders comes within the error of f*, while the curve's height is still about right.
	gap, chance, choice := max(loss-end.level, end.height), normal90*math.Sqrt(end.variance), normal90*math.Sqrt(end.spread)
	if fall := max(0, c.Stretches[curveStretches-1].Loss-loss); isDecayed && gap > fall {
		// Even 1/√t has no more left than it has lost since t/4. A decay seems to promise more, as it speeds up the fall.
		share := fall / gap
		gap, choice, end.height = share*gap, share*choice, share*end.height
	}
	// A slower part of the loss may still be hidden under the one that is seen to fall.
	r := Range{Best: gap, High: gap + math.Hypot(chance, max(choice, end.height))}
	if gap > chance {
		// The shapes differ by factors, and none takes away a fall that is beyond chance.
		r.Low = (gap - chance) * math.Exp(-choice/gap)
	}
	return r.upTo(largest)
}

// extrapolate fits f* + δ·shape(t) for power laws and exponentials of many rates, and weighs each by its likelihood, and
// the slow ones more. The slowest falls as 1/√t, SGD's own worst case, so a loss that shows no sign of levelling off is
// credited with about what it would gain in a run four times as long.
func (c *curve) extrapolate(byPath bool) (mean end, isKnown bool) {
	var times, logTimes, losses, weights [curveStretches]float64
	n, lowest, unit := 0, c.Stretches[0].Loss, 0.0
	for ; n < curveStretches && c.Stretches[n].Count > 0; n++ {
		lowest = min(lowest, c.Stretches[n].Loss)
	}
	if n < fewestStretches {
		return mean, false
	}
	for i, s := range c.Stretches[:n] {
		times[i], losses[i] = s.Samples/c.Stretches[0].Samples, s.Loss-lowest
		if byPath {
			times[i] = max(s.Path/c.Stretches[0].Path, earliest)
		}
		logTimes[i], weights[i] = math.Log(times[i]), math.Hypot(math.Sqrt(s.Variance/s.Count), misshape*losses[i])
		unit = max(unit, weights[i])
	}
	if unit < 1/largest {
		return end{level: lowest}, true
	}
	for i := range n {
		// An exact curve has no error at its lowest point, which must not outweigh the rest without limit.
		nearest := min(weights[max(0, i-1)], weights[min(n-1, i+1)])
		losses[i], weights[i] = losses[i]/unit, unit/max(weights[i], nearest/4, 1e-40*unit)
		weights[i] *= weights[i]
	}

	const rates = 12
	var ends [2 * rates]end
	var shape [curveStretches]float64
	least, rate := math.Inf(1), 0.5
	for k := range ends {
		for i := range n {
			if shape[i] = math.Exp(-rate * logTimes[i]); k%2 == 1 {
				shape[i] = math.Exp(-rate * (times[i] - 1))
			}
		}
		ends[k] = fitShape(shape[:n], losses[:n], weights[:n])
		ends[k].rate = rate
		if least = min(least, ends[k].misfit); k%2 == 1 {
			rate *= 1.5
		}
	}
	var total, square float64
	excess := max(1, least/float64(n-3))
	for _, e := range ends {
		weight := math.Exp((least-e.misfit)/(2*excess)) / e.rate
		total, square = total+weight, square+weight*e.level*e.level
		mean.variance += weight * excess * e.variance
		mean.level, mean.height = mean.level+weight*e.level, mean.height+weight*e.height
	}
	level := mean.level / total
	return end{
		level: lowest + unit*level, height: unit * mean.height / total,
		variance: unit * unit * mean.variance / total, spread: unit * unit * max(0, square/total-level*level),
	}, true
}

// end is where a shape, or a blend of them, takes the loss.
type end struct {
	// level is the loss at last, and height how far above that it is now.
	level, height float64
	// variance is the level's by chance, and spread that between the shapes.
	variance, spread float64
	// misfit is the χ² of one shape, and rate how fast it falls.
	misfit, rate float64
}

// fitShape is weighted least squares of the losses on a constant and a multiple of shape that is not negative.
func fitShape(shape, losses, weights []float64) end {
	var total, xx, xy, yy float64
	for _, w := range weights {
		total += w
	}
	x0, y0 := dot(shape, weights)/total, dot(losses, weights)/total
	for i, w := range weights {
		x, y := shape[i]-x0, losses[i]-y0
		xx, xy, yy = xx+w*x*x, xy+w*x*y, yy+w*y*y
	}
	if !(xx > 0) {
		return end{level: y0, variance: 1 / total, misfit: yy}
	}
	height := max(0, xy/xx)
	return end{level: y0 - height*x0, height: height, variance: 1/total + x0*x0/xx, misfit: max(0, yy-height*xy)}
}
