package es

import (
	"math"
	"slices"
)

// Online fits the noise of one sample, tr Σ ≈ 2Aδ + (B−1)·G + C, as a run goes on. Its state is bounded, can be saved
// as JSON, and is ready at its zero value.
//
// Samples are pooled into rows that grow with the run, so the start, where most changes, is kept in detail. Old rows
// go when the window is full, or sooner if they no longer agree with the new ones.
type Online struct {
	Trail trail `json:"trail"`
	Level Level `json:"level"`
	Rows  []Row `json:"rows"`
	// Open is the row that is being filled, from the step OpenedAt.
	Open     Row   `json:"open"`
	OpenedAt int64 `json:"opened_at"`
	FittedAt int64 `json:"fitted_at"`
	// Fit is the latest fit, for one sample. Unless f* was given it refers to the recent loss: see Fit.WithFStar.
	Fit Fit `json:"fit"`

	solver solver
}

// Options adjusts an Online fit.
type Options struct {
	// Memory is roughly the number of steps that a long run's fit covers.
	Memory int64
	// FStar is the loss's infimum, or nil if that is unknown.
	FStar *float64
}

// DefaultMemory is the usual Options.Memory.
const DefaultMemory = 12000

const (
	windowRows = 160
	// A row covers this share of the steps so far, until it reaches its share of the memory.
	rowGrowth = 16
	// stale is the Drift at which the oldest rows are dropped, down to keptRows.
	stale    = 6
	keptRows = 32
)

// Add takes the noise sample of a step, with the noise as its Moment, and reports whether Fit has changed.
func (o *Online) Add(step int64, sample Row, options Options) bool {
	if !sample.IsUsable() {
		return false
	}
	o.Trail.tame(&sample)
	o.Trail.add(&sample)
	o.Open.Pool(&sample)

	length := min(step/rowGrowth, options.Memory/windowRows)
	if len(o.Rows) > 0 && step-o.OpenedAt < length {
		return false
	}
	if len(o.Rows) >= windowRows {
		o.Rows = slices.Delete(o.Rows, 0, len(o.Rows)-windowRows+1)
	}
	o.Rows = append(slices.Grow(o.Rows, windowRows-len(o.Rows)), o.Open)
	o.Open, o.OpenedAt = Row{}, step
	if len(o.Rows) > settled && step-o.FittedAt <= 5*length/2 {
		return false
	}
	o.FittedAt = step
	o.Fit = o.solver.fitNoise(o.Rows, options.FStar)
	if n := len(o.Rows); o.Fit.Drift > stale && n > keptRows {
		o.Rows = slices.Delete(o.Rows, 0, min(n/3, n-keptRows))
	}
	return true
}

// IsKnown reports whether there is a fit yet.
func (o *Online) IsKnown() bool { return len(o.Rows) > 0 }

// Recent returns the recent means of the loss, of G and of the noise.
func (o *Online) Recent() Row { return o.Level.row() }

// fitNoise fits rows of one-sample noise, in the order of time.
func (s *solver) fitNoise(rows []Row, fStar *float64) Fit {
	reference := recentLoss(rows)
	if fStar != nil {
		reference = *fStar
	}
	var fit Fit
	if s.loadTrailing(rows, reference); len(s.even) > terms+1 {
		s.solve()
		fit = s.intervals(true)
	} else {
		fit = firstGuess(rows, reference)
	}
	fit.Best.B++
	fit.Low.B++
	fit.High.B++
	return fit
}

// recentLoss is the mean loss of the last rows, or of an earlier stretch if that was lower. No f* is above it.
func recentLoss(rows []Row) float64 {
	lowest := math.Inf(1)
	for end, length := len(rows), 1+len(rows)/32; end >= length; end, length = end-length, 1+len(rows)/4 {
		var mean Row
		for i := end - length; i < end; i++ {
			mean.Pool(&rows[i])
		}
		lowest = min(lowest, mean.Loss)
	}
	return lowest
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
