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

	// beliefs are further equations, each divided by its standard error.
	beliefs  [maxBeliefs][terms + 1]float64
	believed int
	// scatter, unless it is 0, is the variance of a row of weight 1 that counts as one more residual.
	scatter float64
	// skew is the share by which the residuals understate the variance.
	skew float64
	// suspected is a θ₁ that the beliefs make likely.
	suspected float64

	// projected holds the columns in the basis of the instruments.
	projected [terms + 1]projection
	theta     vector
	// explained and spread measure the residuals of theta + d within and outside the span of the instruments.
	explained, spread form
	// drift is the factor by which trends in the residuals raise their variance.
	drift float64
}

const (
	maxBeliefs = 3
	// weak is the F statistic under which an instrument counts for nothing.
	weak = 3
)

func (s *solver) reset(fStar float64, capacity int) {
	s.fStar, s.believed, s.scatter, s.skew = fStar, 0, 0, 0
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

// believe adds the equation ⟨weights, θ⟩ = value, which is known to within a standard error.
func (s *solver) believe(weights vector, value, standardError float64) {
	belief := [terms + 1]float64{weights[0], weights[1], weights[2], value}
	if scale(belief[:], 1/standardError); standardError > 0 && standardError < largest {
		s.beliefs[s.believed] = belief
		s.believed++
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
		s.units[j], s.projected[j] = normalise(x), projection{}
		for k, z := range s.instruments {
			s.projected[j][k] = dot(x, z)
		}
	}
	residuals := s.columns[response]
	size, freedom := dot(residuals, residuals), max(1, float64(len(residuals)-terms))
	s.theta = vector{}
	// What the constraints leave over is error too, and so is rounding.
	variance := 0.0
	if s.believed == 0 {
		s.refit()
		variance = (dot(residuals, residuals) + 1e-24*size) / freedom
		s.drift = drift(residuals, variance)
	} else {
		variance = s.refitWithBeliefs(size)
	}

	for j, theta := range s.theta {
		addScaled(s.projected[response][:], -theta, s.projected[j][:])
	}
	for j := range s.columns {
		for k := range j + 1 {
			within := dot(s.projected[j][:], s.projected[k][:])
			all := dot(s.columns[j], s.columns[k])
			outside := all - dot(s.projected[j][:terms], s.projected[k][:terms])
			switch {
			case k == response:
				outside = variance * freedom
			case j == response:
				within, outside = -within, -outside // The residuals fall as a coefficient rises.
			}
			s.explained[j][k], s.explained[k][j] = within, within
			s.spread[j][k], s.spread[k][j] = outside/freedom, outside/freedom
		}
	}
}

// refit finds theta from the projections, and keeps the residuals in step with it.
func (s *solver) refit() {
	theta := nonNegativeLeastSquares(&s.projected)
	for j := range theta {
		addScaled(s.columns[response], s.theta[j]-theta[j], s.columns[j])
	}
	s.theta = theta
}

// refitWithBeliefs weighs the beliefs against the rows, and returns the variance of a row. That comes from fits with the
// first belief alone, as the others could explain away any rows that contradict them.
func (s *solver) refitWithBeliefs(size float64) (variance float64) {
	residuals, unit := s.columns[response], s.units[response]
	suspected := s.suspected * s.units[termGrad] / unit
	least, expected := suspected*suspected*s.discountWeakInstrument(), s.scatter/(unit*unit)
	variance, s.drift = max(least, expected), 1
	for range 2 {
		s.weighBeliefs(1, variance)
		s.refit()
		variance = max(least, (dot(residuals, residuals)+expected+1e-24*size)/float64(max(0, len(residuals)-terms)+1))
		s.drift = drift(residuals, variance)
	}
	s.weighBeliefs(s.believed, variance)
	s.refit()
	return variance
}

func (s *solver) weighBeliefs(count int, variance float64) {
	deviation := math.Sqrt(variance * s.drift * (1 + s.skew))
	for k, belief := range s.beliefs[:count] {
		for j, x := range belief {
			s.projected[j][terms+k] = deviation * x * (s.units[response] / s.units[j])
		}
	}
}

// discountWeakInstrument drops what the rows seem to say of G alone, if its instrument foretells little of it. That would be
// the noise in G, and a fit to it would put B near 0 with confidence.
func (s *solver) discountWeakInstrument() (noise float64) {
	grad, projected := s.columns[termGrad], s.projected[termGrad][:terms]
	noise = max(0, dot(grad, grad)-dot(projected, projected)) / max(1, float64(len(grad)-terms))
	kept := 0.0
	if own := projected[terms-1] * projected[terms-1]; own > weak*noise {
		kept = math.Sqrt(1 - weak*noise/own)
	}
	for j := range s.projected {
		s.projected[j][terms-1] *= kept
	}
	return noise
}

// misfit is the χ² by which the rows and the beliefs disagree.
func (s *solver) misfit() float64 {
	return s.explained[response][response] / (s.drift * (1 + s.skew) * s.spread[response][response])
}

// region is at most 0 for the changes of theta that raise the test statistic by no more than threshold.
func (s *solver) region(threshold float64) (f form) {
	if s.believed > 0 {
		// The errors of the beliefs do not grow with the coefficients, as those of the rows do.
		f = s.explained
		f[response][response] = -threshold * s.spread[response][response]
		return f
	}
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

// intervals follows solve, and returns θ₀/2, θ₁ and θ₂ as A, B and C.
func (s *solver) intervals() Fit {
	drift := s.drift * (1 + s.skew)
	var low, high vector
	loose := 0
	for j := range terms {
		region := s.region(drift * s.threshold(j))
		interval := region.reach(j, &s.theta)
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
		FStar: s.fStar, Confounded: loose > 1, Drift: s.drift,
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
