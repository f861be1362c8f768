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
	Level level `json:"level"`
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
	if !o.Trail.tame(&sample) {
		o.Level.add(step, &sample, o.Trail.Mean.size())
	}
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

// largestNoiseScale stands for a G that is exactly 0.
const largestNoiseScale = 1e12

// Recent returns the recent means of the loss, of G, which is above 0 unless all gradients are, and of the noise, and
// the noise scale tr Σ/G. Where G cannot be told from 0, that is about the least that the samples allow.
func (o *Online) Recent() (mean Row, noiseScale float64) {
	size, grad, noise := o.Trail.Mean.size(), o.Level.gradShare(), o.Level.Noise
	if o.Level.Inverse > 0 {
		// The long mean is the steadier, and the trail keeps it from lagging far.
		size = min(2*size, max(size/2, 1/o.Level.Inverse))
	}
	if noise > 0 {
		noiseScale = min(largestNoiseScale, noise/grad)
	}
	return Row{Loss: o.Trail.Mean.Loss, FullGradNormSq: size * grad, Moment: size * noise}, noiseScale
}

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

// level holds running means of G and of the noise, each relative to the size of the samples before it. So a fall by
// orders, or a spike, weighs no more than any other stretch of the run.
type level struct {
	Grad  float64 `json:"grad"`
	Noise float64 `json:"noise"`
	// Inverse is the mean of 1/size, which turns the two back into weighted means.
	Inverse float64 `json:"inverse"`
	// GradSq is the mean of the squares behind Grad, and Share the sum of the squared weights in that mean.
	GradSq  float64 `json:"grad_sq"`
	Share   float64 `json:"share"`
	Samples int     `json:"samples"`
	Step    int64   `json:"step"`
}

const (
	// The means cover a sixth of the run, but at least levelSamples samples and otherwise at most levelSteps steps.
	levelSamples = 6
	levelSteps   = 400
)

func (l *level) add(step int64, r *Row, size float64) {
	if l.Samples == 0 || size < r.size()/outlier {
		size = r.size()
	}
	if !(size > 1/largest) {
		return
	}
	l.Samples = min(l.Samples+1, levelSamples)
	weight := 1 / float64(l.Samples)
	if l.Samples == levelSamples {
		weight = min(weight, float64(max(1, step-l.Step))/min(levelSteps, float64(step)/6+1))
	}
	grad := r.FullGradNormSq / size
	l.Grad += weight * (grad - l.Grad)
	l.Noise += weight * (r.Moment/size - l.Noise)
	l.Inverse += weight * (1/size - l.Inverse)
	l.GradSq += weight * (grad*grad - l.GradSq)
	l.Share = (1-weight)*(1-weight)*l.Share + weight*weight
	l.Step = step
}

// gradShare is Grad made positive smoothly: Grad itself when it is well above its standard error, most of that error
// when Grad is 0, and less below.
func (l *level) gradShare() float64 {
	variance := l.GradSq
	if l.Share < 1 {
		variance = max(0, l.GradSq-l.Grad*l.Grad) * l.Share / (1 - l.Share)
	}
	return max(0, l.Grad+math.Sqrt(l.Grad*l.Grad+2*variance)) / 2
}
