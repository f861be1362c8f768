package es

import (
	"math"

	"github.com/estune/estune/pkg/chain"
)

// Estimate is the fit as things are now.
type Estimate struct {
	Fit
	// Gap is f − f* at the recent loss.
	Gap    Range  `json:"gap"`
	Shares Shares `json:"shares"`
	// Rows counts the latest rows, which the constants describe.
	Rows int `json:"rows"`
}

// entry is a row of noise, with what was expected of it beforehand. That holds none of its errors, so it can weigh the
// row and be its instrument.
type entry struct {
	Row
	Expected Row `json:"expected"`
	// Step is that of the row's first sample.
	Step int64 `json:"step"`
}

// present is what is known of the latest moment, beside the rows.
type present struct {
	// Row holds the loss, G and the noise, which is known to within noiseError of itself.
	Row
	noiseError float64
	// rise is 2A over the noise: how much of the noise a unit of loss holds. It is unknown if riseError is 0.
	rise, riseError float64
	// unexplained is the share of E‖g‖² that is on its way out, to judge by its own course, beyond what the loss can take.
	unexplained float64
	// fallen is the factor by which it has fallen in the last three quarters of the run.
	fallen float64
	// gap is cut to mostGap only at last, so that a constant added to the loss leaves B, and so the step, as they are.
	gap     Range
	mostGap float64
	// fStar is nil unless it was given.
	fStar *float64
	// scatter is the variance to expect of a row of weight 1, until the rows show their own.
	scatter float64
	// skew is the share by which the rows understate their variance, as samples that scatter widely are mostly too low.
	skew float64
}

const (
	// The fit goes back as far as one set of constants holds: it halves the rows while they drift by more than stale, or
	// disagree with the present by a χ² of more than disagreement. Under fewestRows it takes none.
	fewestRows = 6
	stale      = 4
	// A row whose noise has since grown by more than sharpened is of another network.
	sharpened = 2
	// The rows contradict the slope between batches if it raises their χ² by contradiction.
	contradiction = 4
	// The noise scale has grown if it is grownScale times that of a third of the rows.
	grownScale = 2.5
	// Until the rows show that G holds provenShare of the noise, its share is taken to be as much of the noise's fall as
	// the loss does not explain, give or take doubtedShare.
	provenShare, doubtedShare = 0.25, 0.2
	// Noise under silent times G is rounding.
	silent = 1e-9
)

// evidence says what a fit takes beside its rows and the present noise.
type evidence struct {
	// reference is the loss at which δ is 0.
	reference float64
	// least is the noise under which a row is left out, as a share of the present one.
	least float64
	// slope takes the slope between batches, and geometry is a share to expect of G, if it is known.
	slope    bool
	geometry chain.Value
	// wary gives the rows the errors that they would have if G held all the noise.
	wary bool
}

// fitPresent fits noise ≈ 2Aδ + (B−1)·G + C to rows in the order of time, as it is after the last.
func (s *solver) fitPresent(rows []entry, now present) Estimate {
	e := s.weighEvidence(rows, now)
	sum := e.FStar + e.Gap.Low + e.Gap.Best + e.Gap.High + e.Drift
	for _, share := range e.Shares {
		sum += share.Low + share.Best + share.High
	}
	if !chain.IsFinite(sum+e.Best.SecondMoment(1, 1)+e.Low.SecondMoment(1, 1)) || math.IsNaN(e.High.SecondMoment(1, 1)) {
		// Numbers hundreds of orders apart have overflowed.
		e = Estimate{Fit: firstGuess([]Row{now.Row}, now.Loss)}
		e.Best.B, e.Low.B = 1, 1
	}
	return e
}

func (s *solver) weighEvidence(rows []entry, now present) Estimate {
	e := evidence{reference: now.Loss, least: 1.0 / sharpened}
	if now.fStar != nil {
		e.reference = *now.fStar
	}
	if !(now.Moment > max(silent*now.FullGradNormSq, 1/largest)) {
		none := Constants{B: 1}
		if now.fStar == nil {
			now.gap = now.gap.upTo(now.mostGap)
		}
		return Estimate{Fit: Fit{Best: none, Low: none, High: none, FStar: now.Loss - now.gap.Best, Drift: 1}, Gap: now.gap}
	}
	// The errors of G count B−1 times, so a small B always seems to fit better, which must not rule out a large one.
	e.wary = isSteady(rows, &now)
	for !s.agrees(rows, &now, e) && len(rows) > 0 {
		if rows = rows[len(rows)/2:]; len(rows) < fewestRows {
			rows = nil
		}
	}
	// A network sharpens as its loss falls, which hides A from the rows. The slope between batches then stands alone,
	// unless the rows show that it comes from G.
	misfit, hidden := s.misfit(), 2*s.constants(s.theta).A < now.rise*now.Moment
	e.slope = true
	if s.solvePresent(rows, &now, e); hidden && s.misfit() > misfit+contradiction {
		if e.slope = false; s.leastB(rows, &now, e)*now.FullGradNormSq < now.Moment/2 {
			e.slope, rows = true, nil
		}
	}
	leastB := s.leastB(rows, &now, e)
	if leastB*now.FullGradNormSq < provenShare*now.Moment {
		if e.geometry = chain.Known(0); e.wary {
			e.geometry = chain.Known(now.unexplained)
		}
	}
	s.solvePresent(rows, &now, e)
	fit := s.intervals()
	if now.fStar == nil {
		// No more of the loss can go than would take all the noise with it.
		if c := fit.Best; c.A > 0 {
			now.mostGap = min(now.mostGap, (c.C+c.B*now.FullGradNormSq)/(2*c.A))
		}
		now.gap = now.gap.upTo(now.mostGap)
		fit = fit.lowered(now.gap)
	}
	fit.Best.B, fit.Low.B, fit.High.B = fit.Best.B+1, fit.Low.B+1, fit.High.B+1
	shares := fit.Shares(now.gap, now.FullGradNormSq)
	fit.Low.B = min(fit.Low.B, leastB+1)
	return Estimate{Fit: fit, Gap: now.gap, Shares: shares, Rows: len(rows)}
}

// isSteady reports whether the noise scale has not grown, as it cannot while G holds the noise. If G fell alone, it
// would grow as much as E‖g‖² has fallen.
func isSteady(rows []entry, now *present) bool {
	lower, grown := 0, max(grownScale, math.Sqrt(now.fallen))
	for i := range rows {
		if r := &rows[i].Expected; grown*(r.Moment/now.Moment) < r.FullGradNormSq/now.FullGradNormSq {
			lower++
		}
	}
	return 3*lower < len(rows)
}

// agrees reports whether one set of constants fits all the rows and the evidence.
func (s *solver) agrees(rows []entry, now *present, e evidence) bool {
	s.solvePresent(rows, now, e)
	return s.drift <= stale && s.misfit() <= disagreement
}

// lowered refers a fit to an f* that is gap under its own.
func (f Fit) lowered(gap Range) Fit {
	if 2*(f.Best.A*gap.Best) > f.Best.C {
		f.Best.A = f.Best.C / (2 * gap.Best)
		f.Low.A = min(f.Low.A, f.Best.A)
	}
	term := f.gapTerm(gap)
	c := max(0, f.Best.C-term.Best)
	f.Low.C = max(0, c-math.Hypot(f.Best.C-f.Low.C, term.High-term.Best))
	f.High.C = min(Unbounded, c+math.Hypot(f.High.C-f.Best.C, term.Best-term.Low))
	f.Best.C, f.FStar = c, f.FStar-gap.Best
	return f
}

// leastB is the lower limit of B−1 from noise that has fallen with G. That the two rise together shows nothing, as the
// noise of a network stirs up its G.
func (s *solver) leastB(rows []entry, now *present, e evidence) float64 {
	e.least = 1
	s.solvePresent(rows, now, e)
	return s.intervals().Low.B
}

func (s *solver) solvePresent(rows []entry, now *present, e evidence) {
	gap, grad, noise := now.Loss-e.reference, now.FullGradNormSq, now.Moment
	s.reset(e.reference, windowRows)
	if s.scatter, s.skew, s.suspected = now.scatter, now.skew, 0; e.wary && grad > 0 {
		s.suspected = noise / grad
	}
	for i := range rows {
		if r := &rows[i]; r.Expected.Moment >= e.least*noise {
			s.add(&r.Row, &r.Expected, max(r.Expected.Moment, max(r.Moment, s.suspected*math.Abs(r.FullGradNormSq))/outlier))
		}
	}
	s.believe(vector{gap, grad, 1}, noise, now.noiseError*noise)
	if e.slope {
		s.believe(vector{1 - now.rise*gap, -now.rise * grad, -now.rise}, 0, now.riseError*noise)
	}
	if share, isKnown := e.geometry.Get(); isKnown {
		s.believe(vector{termGrad: grad}, share*noise, doubtedShare*noise)
	}
	s.solve()
}
