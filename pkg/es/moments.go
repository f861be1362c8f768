package es

import (
	"math"
	"slices"
)

// FitMoments fits rows whose Moment is the second moment E‖g‖², so B may be anywhere from 0 up. The rows must be
// usable, and may be in any order. They are taken as exact in loss and G, unless they are in the order of time and
// show that they are not, in which case each row's predecessors serve as its instrument and instrumented is true.
func FitMoments(rows []Row, fStar float64) (fit Fit, instrumented bool) {
	return new(solver).fitMoments(rows, fStar)
}

const (
	reweightings = 3
	// instrumentRows is the number of rows that instruments need.
	instrumentRows = 30
	// disagreement is the 99% point of χ² with two degrees of freedom.
	disagreement = 9.21
)

func (s *solver) fitMoments(rows []Row, fStar float64) (fit Fit, instrumented bool) {
	var mean Row
	for i := range rows {
		mean.Pool(&rows[i])
	}
	if len(rows) < terms || !(mean.size() > 1/largest) {
		return firstGuess(rows, fStar), false
	}
	// Errors are in proportion to the true value. The measured one would favour rows that came out low, so it only
	// starts the iteration, and keeps a row that the fit puts near 0 from outweighing the rest.
	for pass := range reweightings + 1 {
		s.reset(fStar, len(rows))
		for i := range rows {
			r := &rows[i]
			level := r.size()
			if pass > 0 {
				level = max(fit.SecondMoment(r.Loss, max(0, r.FullGradNormSq)), level/outlier)
			}
			if !(level > 1/largest) {
				level = mean.size()
			}
			s.add(r, r, level)
		}
		if s.solve(); pass < reweightings {
			fit = Fit{Best: s.constants(s.theta), FStar: fStar}
		}
	}
	fit = s.intervals(false)
	if len(rows) == terms {
		// Three rows fit any three constants, and leave nothing from which to judge their errors.
		guess := firstGuess(rows, fStar)
		guess.Best = fit.Best
		return guess, false
	}
	if s.loadTrailing(rows, fStar); len(s.even) < instrumentRows {
		return fit, false
	}
	s.solve()
	// If noise in the loss or in G has biased the plain fit, its residuals depend on the instruments.
	if s.statistic(fit.Best) > disagreement*fit.Drift {
		return s.intervals(false), true
	}
	return fit, false
}

// statistic is how much worse than theta the constants fare in the test behind the intervals.
func (s *solver) statistic(c Constants) float64 {
	change := [terms + 1]float64{2 * c.A, c.B, c.C, 1}
	for j, theta := range s.theta {
		change[j] = change[j]*s.units[j]/s.units[response] - theta
	}
	spread := s.spread.at(&change, &change)
	if spread < 1e-18 {
		return 0 // The constants fit every row exactly.
	}
	return s.explained.at(&change, &change)/spread - s.explained[response][response]/s.spread[response][response]
}

// Rolling fits a series of measurements of the second moment over time, each time from the latest Window of them.
type Rolling struct {
	// Window is the number of measurements in a fit, or 0 for 50.
	Window int
	// FStar is the loss's infimum. While a loss in the window is lower, that loss is used.
	FStar float64

	rows     []Row
	count    int
	fitAt    int
	fit      Fit
	envelope Envelope
	regime   string
	solver   solver
}

// Point is what Rolling knows after a measurement.
type Point struct {
	// Fit includes the measurement, and Fitted is its value there.
	Fit    Fit
	Fitted float64
	// Bound is the envelope that the earlier measurements gave for this one. It is 0 while they are too few.
	Bound float64
	// Regime is one of the values of signals.Regime.
	Regime string
}

const (
	defaultWindow = 50
	// Each of this many first measurements gets a fit of its own. Later ones share, so a long series is cheap.
	ownFits = 500
)

// Add takes the next measurement, which must be usable.
func (r *Rolling) Add(row Row) Point {
	var point Point
	if r.count >= terms {
		predicted := max(r.fit.SecondMoment(row.Loss, row.FullGradNormSq), row.FullGradNormSq, r.lowest()/outlier)
		point.Bound = predicted * r.envelope.Factor()
		r.envelope.Add(predicted, row.Moment)
	}
	window := max(terms, r.Window)
	if r.Window == 0 {
		window = defaultWindow
	}
	if len(r.rows) == 2*window {
		r.rows = slices.Delete(r.rows, 0, window)
	}
	r.rows = append(r.rows, row)
	if r.count++; r.count-r.fitAt > min(r.count/ownFits, window) {
		rows, fStar := r.rows[max(0, len(r.rows)-window):], r.FStar
		for i := range rows {
			fStar = min(fStar, rows[i].Loss)
		}
		r.fit, _ = r.solver.fitMoments(rows, fStar)
		r.fitAt = r.count
	}
	r.regime = r.fit.Regime(row.Loss, row.FullGradNormSq, r.regime)
	point.Fit, point.Fitted, point.Regime = r.fit, r.fit.SecondMoment(row.Loss, row.FullGradNormSq), r.regime
	return point
}

// lowest is the smallest of the last few moments.
func (r *Rolling) lowest() float64 {
	lowest := math.Inf(1)
	for _, row := range r.rows[len(r.rows)-terms:] {
		lowest = min(lowest, row.Moment)
	}
	return lowest
}
