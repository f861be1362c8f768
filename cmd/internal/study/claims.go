package study

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/sampler"
)

// arm is what was measured under one sampler.
type arm struct {
	sampler sampler.Kind
	// rows are the first seed's measurements.
	rows []es.Row
	// losses and accuracies are each seed's at its end.
	losses, accuracies []float64
	updates, limited   int64
}

// Outcome says whether a claim held.
type Outcome string

// The outcomes.
const (
	Held      Outcome = "held"
	Failed    Outcome = "did not hold"
	Undecided Outcome = "undecided"
)

// What the claims are held to.
const (
	lossTolerance     = 0.05 // of the loss's fall from the start
	accuracyTolerance = 0.01
	significance      = 0.05
	errorTolerance    = 0.10 // the median error of a prediction
	biasTolerance     = 0.05 // the mean residual
)

// Equivalence is the claim that the samplers train alike.
type Equivalence struct {
	Outcome  Outcome    `json:"outcome"`
	Seeds    int        `json:"seeds"`
	Loss     Comparison `json:"full_loss"`
	Accuracy Comparison `json:"test_accuracy"`
}

// Comparison sets the samplers' final values side by side.
type Comparison struct {
	// Means has each sampler's mean over the seeds, and Gap is their range.
	Means     []float64 `json:"means"`
	Gap       float64   `json:"gap"`
	Tolerance float64   `json:"tolerance"`
	// Scatter is the deviation of one run, and P the chance of samplers this unlike if only that scatter is at work.
	// Both need two seeds.
	Scatter chain.Value `json:"scatter"`
	P       chain.Value `json:"p"`
}

// compare is an analysis of variance in which each seed, whose first weights the samplers share, is a block.
func compare(values [][]float64, tolerance float64) Comparison {
	c := Comparison{Tolerance: tolerance}
	samplers, seeds := len(values), len(values[0])
	seedMeans := make([]float64, seeds)
	for _, bySeed := range values {
		c.Means = append(c.Means, stat.Mean(bySeed, nil))
		for seed, x := range bySeed {
			seedMeans[seed] += x / float64(samplers)
		}
	}
	c.Gap = slices.Max(c.Means) - slices.Min(c.Means)
	grand, between := stat.MeanVariance(c.Means, nil)
	var residual float64
	for i, bySeed := range values {
		for seed, x := range bySeed {
			deviation := x - c.Means[i] - seedMeans[seed] + grand
			residual += deviation * deviation
		}
	}
	if freedom := float64((samplers - 1) * (seeds - 1)); freedom > 0 && residual > 0 {
		residual /= freedom
		c.Scatter = chain.Known(math.Sqrt(residual))
		c.P = chain.Known(distuv.F{D1: float64(samplers - 1), D2: freedom}.Survival(float64(seeds) * between / residual))
	}
	return c
}

func (c Comparison) outcome() Outcome {
	switch {
	case c.Gap <= c.Tolerance:
		return Held
	case c.P.Or(1) < significance:
		return Failed
	}
	return Undecided
}

// every is Held if all are, and Failed if any is.
func every(outcomes ...Outcome) Outcome {
	for _, worst := range []Outcome{Failed, Undecided} {
		if slices.Contains(outcomes, worst) {
			return worst
		}
	}
	return Held
}

func judgeEquivalence(arms []arm) Equivalence {
	var losses, accuracies [][]float64
	var fall float64
	for _, a := range arms {
		losses, accuracies = append(losses, a.losses), append(accuracies, a.accuracies)
		fall += (a.rows[0].Loss - stat.Mean(a.losses, nil)) / float64(len(arms))
	}
	e := Equivalence{Seeds: len(losses[0]), Loss: compare(losses, lossTolerance*max(0, fall)), Accuracy: compare(accuracies, accuracyTolerance)}
	e.Outcome = every(e.Loss.outcome(), e.Accuracy.outcome())
	return e
}

// Tracking is how well the ES model follows one sampler's second moment. Errors are relative to the measurement.
type Tracking struct {
	Outcome Outcome `json:"outcome"`
	// Residual is the median size, and Bias the mean, of the residuals of fits that include the measurement.
	Residual float64 `json:"median_residual"`
	Bias     float64 `json:"mean_residual"`
	// Error is the median size of the error in predicting a measurement from those before it. BoundedError is the
	// same for bounded variance, E‖g‖² = G + σ², with the σ² of the last one or of the window before, whichever does better.
	Error        float64 `json:"median_prediction_error"`
	BoundedError float64 `json:"bounded_variance_error"`
	// Coverage is the share of those measurements that were under the envelope.
	Coverage float64 `json:"envelope_coverage"`
}

func track(rows []es.Row, window int) Tracking {
	var t Tracking
	var residuals, errors, boundedErrors, lastErrors []float64
	var before es.Point
	rolling, judged := es.Rolling{}, float64(len(rows)-window)
	for k, row := range rows {
		point := rolling.Add(row)
		if k >= window {
			relative := func(fitted float64) float64 {
				return (row.Moment - fitted) / max(row.Moment, math.SmallestNonzeroFloat32)
			}
			past := pooled(rows[k-window : k])
			residuals = append(residuals, relative(point.Fitted))
			errors = append(errors, relative(before.SecondMoment(row.Loss, row.FullGradNormSq)))
			boundedErrors = append(boundedErrors, relative(row.FullGradNormSq+past.Moment-past.FullGradNormSq))
			lastErrors = append(lastErrors, relative(row.FullGradNormSq+rows[k-1].Moment-rows[k-1].FullGradNormSq))
			if row.Moment <= point.Bound {
				t.Coverage += 1 / judged
			}
		}
		before = point
	}
	t.Bias, t.Residual, t.Error = stat.Mean(residuals, nil), medianSize(residuals), medianSize(errors)
	t.BoundedError = min(medianSize(boundedErrors), medianSize(lastErrors))
	t.Outcome = Failed
	if t.Error <= errorTolerance && math.Abs(t.Bias) <= biasTolerance {
		t.Outcome = Held
	}
	return t
}

func pooled(rows []es.Row) (mean es.Row) {
	for i := range rows {
		mean.Pool(&rows[i])
	}
	return mean
}

func medianSize(values []float64) float64 {
	sizes := make([]float64, len(values))
	for i, x := range values {
		sizes[i] = math.Abs(x)
	}
	slices.Sort(sizes)
	return (sizes[(len(sizes)-1)/2] + sizes[len(sizes)/2]) / 2
}

// Phases is the claim for one sampler that geometry, the term (B−1)·G, holds under half of the noise in the first
// third of the run, and over half after it.
type Phases struct {
	Outcome Outcome `json:"outcome"`
	Early   Phase   `json:"early"`
	Late    Phase   `json:"late"`
}

// Phase is the fit of one stretch of a run, with f* = 0.
type Phase struct {
	es.Constants
	// Geometry is the share of the noise that (B−1)·G holds, between the ends of B's 90% interval.
	Geometry     float64 `json:"geometry_share"`
	GeometryLow  float64 `json:"geometry_share_low"`
	GeometryHigh float64 `json:"geometry_share_high"`
}

func fitPhase(rows []es.Row) Phase {
	fit, _ := es.FitMoments(rows, 0)
	mean := pooled(rows)
	share := func(c es.Constants) float64 {
		noise := max(mean.Moment-mean.FullGradNormSq, math.SmallestNonzeroFloat32)
		return min(1, max(0, c.B-1)*mean.FullGradNormSq/noise)
	}
	return Phase{fit.Best, share(fit.Best), share(fit.Low), share(fit.High)}
}

func splitPhases(rows []es.Row) Phases {
	third := len(rows)/3 + 1
	p := Phases{Outcome: Undecided, Early: fitPhase(rows[:third]), Late: fitPhase(rows[third:])}
	switch {
	case p.Early.GeometryHigh < 0.5 && p.Late.GeometryLow > 0.5:
		p.Outcome = Held
	case p.Early.GeometryLow > 0.5 || p.Late.GeometryHigh < 0.5:
		p.Outcome = Failed
	}
	return p
}

// majority is the outcome of more than half, or else Undecided.
func majority(outcomes []Outcome) Outcome {
	counts := map[Outcome]int{}
	for _, outcome := range outcomes {
		if counts[outcome]++; 2*counts[outcome] > len(outcomes) {
			return outcome
		}
	}
	return Undecided
}
