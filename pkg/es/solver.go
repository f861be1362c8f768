package es

import (
	"math"
	"slices"
)

// solver fits Moment ≈ θ₀·δ + θ₁·G + θ₂ with θ ≥ 0 by weighted instrumental variables. Plain least squares is the
// case in which each row is its own instrument. Its memory is reused from fit to fit.
//
// The intervals invert the Anderson–Rubin test: they hold every θ ≥ 0 whose residuals the instruments cannot tell
// from noise. Unlike estimate ± error, that stays right when columns are collinear or G is mostly noise.
type solver struct {
	fStar float64
	// columns holds the weighted terms, each divided by its unit, and the response, which solve turns into residuals.
	columns     [terms + 1][]float64
	instruments [terms][]float64
	// even is the square root of each row's Weight: the column of a constant relative error.
	even  []float64
	units [terms + 1]float64

	// projected holds the columns in the basis of the instruments.
	projected [terms + 1]vector
	theta     vector
	// explained and spread measure the residuals of theta + d within and outside the span of the instruments.
	explained, spread form
}

func (s *solver) reset(fStar float64, capacity int) {
	s.fStar = fStar
	for j := range s.columns {
		s.columns[j] = slices.Grow(s.columns[j][:0], capacity)
	}
	for j := range s.instruments {
		s.instruments[j] = slices.Grow(s.instruments[j][:0], capacity)
	}
	s.even = slices.Grow(s.even[:0], capacity)
}

// add appends a row whose errors are in proportion to level. The instrument must hold none of its errors.
func (s *solver) add(r, instrument *Row, level float64) {
	root := math.Sqrt(r.Weight)
	w := root / level
	s.even = append(s.even, root)
	for j, x := range [...]float64{r.Loss - s.fStar, r.FullGradNormSq, 1, r.Moment} {
		s.columns[j] = append(s.columns[j], w*x)
	}
	for j, z := range [...]float64{1, instrument.Loss - s.fStar, instrument.FullGradNormSq} {
		s.instruments[j] = append(s.instruments[j], w*z)
	}
}

// loadTrailing takes rows in the order of time, with the trail of the earlier ones as the instrument of each.
func (s *solver) loadTrailing(rows []Row, fStar float64) {
	s.reset(fStar, cap(rows))
	var past trail
	for i := range rows {
		r := rows[i]
		if level := past.Mean.size(); level > 1/largest {
			if excess := r.size() / (outlier * level); excess > 1 {
				level *= excess
			}
			s.add(&r, &past.Mean, level)
		}
		past.add(&r)
	}
}

// solve finds theta, and prepares the forms from which the intervals come.
func (s *solver) solve() {
	var shares vector
	for j, z := range s.instruments {
		normalise(z)
		orthonormalise(z, s.instruments[:j], shares[:])
	}
	for j, x := range s.columns {
		s.units[j] = normalise(x)
		for k, z := range s.instruments {
			s.projected[j][k] = dot(x, z)
		}
	}
	s.theta = nonNegativeLeastSquares(&s.projected)

	residuals := s.columns[response]
	size := dot(residuals, residuals)
	for j, theta := range s.theta {
		addScaled(residuals, -theta, s.columns[j])
		addScaled(s.projected[response][:], -theta, s.projected[j][:])
	}
	freedom := max(1, float64(len(residuals)-terms))
	for j := range s.columns {
		for k := range j + 1 {
			within := dot(s.projected[j][:], s.projected[k][:])
			all := dot(s.columns[j], s.columns[k])
			outside := all - within
			switch {
			case k == response:
				outside = all + 1e-24*size // What the constraints left over is error too, and so is rounding.
			case j == response:
				within, outside = -within, -outside // The residuals fall as a coefficient rises.
			}
			s.explained[j][k], s.explained[k][j] = within, within
			s.spread[j][k], s.spread[k][j] = outside/freedom, outside/freedom
		}
	}
}

// region is at most 0 for the changes of theta that raise the test statistic by no more than threshold.
func (s *solver) region(threshold float64) (f form) {
	if variance := s.spread[response][response]; variance > 0 {
		threshold += s.explained[response][response] / variance
	}
	for j := range f {
		for k := range f {
			f[j][k] = s.explained[j][k] - threshold*s.spread[j][k]
		}
		f[j][j] -= 1e-13 * s.explained[j][j] // Rounding must not close a direction in which the data say nothing.
	}
	return f
}

// intervals follows solve, and returns θ₀/2, θ₁ and θ₂ as A, B and C. If wary, B's lower limit also allows that the
// noise grows as the loss falls, as it does in a network that sharpens. The model has no term for that, and would
// charge it to G.
func (s *solver) intervals(wary bool) Fit {
	drift := drift(s.columns[response], s.spread[response][response])
	var low, high vector
	loose := 0
	for j := range terms {
		region := s.region(drift * s.threshold(j))
		interval := region.reach(j, &s.theta)
		if wary && j == termGrad {
			interval.low = min(interval.low, region.freeLow(j, &s.theta))
		}
		whole, most := s.ceiling(j, drift)
		if math.IsInf(interval.high, 1) {
			interval.high = max(most, s.theta[j])
		}
		low[j], high[j] = interval.low, interval.high
		if width := high[j] - low[j]; width > s.theta[j]/2 && width > whole/4 {
			loose++
		}
	}
	return Fit{
		Best: s.constants(s.theta), Low: s.constants(low), High: s.constants(high),
		FStar: s.fStar, Confounded: loose > 1, Drift: drift,
	}
}

// ceiling returns the value at which coefficient j alone would account for the mean response, and an upper limit on
// that. It holds because no term is negative.
func (s *solver) ceiling(j int, drift float64) (whole, most float64) {
	total := dot(s.even, s.columns[response])
	for k, theta := range s.theta {
		total += theta * dot(s.even, s.columns[k])
	}
	margin := critical(float64(len(s.even)-terms)) * drift * dot(s.even, s.even)
	term := dot(s.even, s.columns[j])
	if term <= 0 {
		return 0, math.Inf(1)
	}
	if least := term - math.Sqrt(margin*max(0, s.spread[j][j])); least > 0 {
		return total / term, (total + math.Sqrt(margin*s.spread[response][response])) / least
	}
	return total / term, math.Inf(1)
}

func (s *solver) constants(theta vector) Constants {
	theta[termGap] /= 2
	for j := range theta {
		if theta[j] = theta[j] * s.units[response] / s.units[j]; !(theta[j] < Unbounded) {
			theta[j] = Unbounded
		}
	}
	return Constants{A: theta[termGap], B: theta[termGrad], C: theta[termBase]}
}
