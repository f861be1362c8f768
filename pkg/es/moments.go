package es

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
	fit = s.intervals()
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
		return s.intervals(), true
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

// firstGuess puts all the noise down to C, for rows too few to tell the terms apart.
func firstGuess(rows []Row, fStar float64) Fit {
	var mean Row
	for i := range rows {
		mean.Pool(&rows[i])
	}
	return Fit{
		Best: Constants{C: mean.Moment}, High: Constants{A: Unbounded, B: Unbounded, C: Unbounded},
		FStar: fStar, Confounded: true, Drift: 1,
	}
}
