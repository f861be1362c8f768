package es

import "slices"

// Rolling is Online for exact measurements of the second moment, evenly spaced in time. Its constants are those of
// the measurements' batch size.
type Rolling struct {
	// FStar is the loss's infimum, or nil if that is unknown.
	FStar *float64

	rows         []entry
	curve        curve
	count, fitAt int
	point        Point
	envelope     Envelope
	solver       solver
}

// Point is what Rolling knows after a measurement.
type Point struct {
	// Estimate includes the measurement, and Fitted is its value there.
	Estimate
	Fitted float64
	// Bound is the envelope that the earlier measurements gave for this one. It is 0 while they are too few.
	Bound float64
	// Regime is one of the values of signals.Regime.
	Regime string
}

// Each of this many first measurements gets a fit of its own. Later ones share, so a long series is cheap.
const ownFits = 500

// Add takes the next measurement, which must be usable.
func (r *Rolling) Add(row Row) Point {
	p := &r.point
	if r.count >= terms {
		predicted := max(p.SecondMoment(row.Loss, row.FullGradNormSq), r.rows[len(r.rows)-1].Moment/outlier)
		p.Bound = predicted * r.envelope.Factor()
		r.envelope.Add(predicted, row.Moment)
	}
	r.count++
	r.curve.add(clock{Samples: float64(r.count)}, row.Loss, true)
	noise := Row{Loss: row.Loss, FullGradNormSq: max(0, row.FullGradNormSq), Weight: 1}
	noise.Moment = max(0, row.Moment-noise.FullGradNormSq)
	expected := noise
	expected.Moment = row.Moment // The errors are those of the second moment.
	r.rows = append(slices.Delete(r.rows, 0, max(0, len(r.rows)+1-windowRows)), entry{Row: noise, Expected: expected})
	if r.count-r.fitAt > min(r.count/ownFits, windowRows) {
		r.fitAt = r.count
		p.Estimate = r.solver.fitPresent(r.rows, present{
			Row: noise, noiseError: levelError, gap: r.curve.gap(row.Loss, r.FStar), mostGap: r.curve.most(row.Loss), fStar: r.FStar,
		})
		p.Regime = p.Shares.Regime(p.Regime)
	}
	p.Fitted = p.SecondMoment(row.Loss, row.FullGradNormSq)
	return *p
}
