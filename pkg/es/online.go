package es

import (
	"cmp"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// Online follows a run, and fits the noise of one sample, tr Σ ≈ 2Aδ + (B−1)·G + C, as it is now. Its state is bounded,
// can be saved as JSON, and is ready at its zero value.
type Online struct {
	Level level `json:"level"`
	Slope slope `json:"slope"`
	// Losses and Moments are the courses of the loss and of ‖g‖². The second is for the first batch size: changes of that
	// have since multiplied it by Growth.
	Losses  curve   `json:"losses"`
	Moments curve   `json:"moments"`
	Growth  float64 `json:"growth"`
	// Path is the sum of the step sizes.
	Path float64 `json:"path"`
	// Rows pools the noise samples. The last is still open.
	Rows     []entry `json:"rows"`
	FittedAt int64   `json:"fitted_at"`
	// Estimate is the latest fit, for one sample.
	Estimate Estimate `json:"estimate"`

	solver solver
}

// Options adjusts an Online fit.
type Options struct {
	// Memory is roughly the most steps that a fit covers, or 0 for 12,000.
	Memory int64
	// FStar is the loss's infimum, or nil if that is unknown.
	FStar *float64
}

const (
	defaultMemory = 12000
	windowRows    = 64
	// A row covers 1/rowDivisor of the steps so far, until it reaches its share of the memory. So the start, where most
	// changes, is kept in detail.
	rowDivisor = 10
	// Batches can be compared if their sizes change E‖g‖² by under likeBatches, as counts of tokens do.
	likeBatches = 0.2
	// The fit is made anew each time the run has grown by 1/fitDivisor, and at least every fitSteps.
	fitDivisor, fitSteps = 16, 50
)

// Add takes a step, and reports whether Estimate has changed.
func (o *Online) Add(in *chain.Input, options Options) bool {
	l, observed := &o.Level, &in.Observation
	before := l.Euclidean
	if batch := EffectiveBatch(observed); batch != l.Batch {
		factor := l.resize(batch)
		o.Slope.rescale(factor)
		if o.Growth = cmp.Or(o.Growth, 1) * factor; math.Abs(factor-1) > likeBatches {
			before = 0
		}
	}
	o.Slope.add(observed.Loss, observed.GradNormSq, before, l.signal())
	isFirst := !l.isKnown()
	if sample := NoiseRow(in); in.Noise.IsKnown() && sample.IsUsable() {
		// Until then too little is expected of a row to weigh it.
		if l.Samples >= fewestSamples {
			o.addSample(in.Step, &sample, cmp.Or(options.Memory, defaultMemory))
		}
		l.addSample(in, &sample)
	}
	o.Path = min(largest, o.Path+in.LastStepSize)
	time := clock{Samples: float64(in.Samples) + float64(observed.BatchSize), Path: o.Path}
	o.Losses.add(time, observed.Loss, false)
	o.Moments.add(time, l.addStep(in)/o.Growth, false)
	if !l.isKnown() || !isFirst && in.Step-o.FittedAt < min(int64(l.Steps)/fitDivisor, fitSteps) {
		return false
	}
	o.FittedAt, o.Estimate = in.Step, o.solver.fitPresent(o.Rows, o.present(options.FStar))
	return true
}

func (o *Online) addSample(step int64, sample *Row, memory int64) {
	if len(o.Rows) == 0 || step-o.Rows[len(o.Rows)-1].Step >= min(int64(o.Level.Steps)/rowDivisor, memory/windowRows) {
		o.Rows = slices.Delete(o.Rows, 0, max(0, len(o.Rows)+1-windowRows))
		o.Rows = append(slices.Grow(o.Rows, windowRows-len(o.Rows)), entry{Expected: o.Level.row(), Step: step})
	}
	o.Rows[len(o.Rows)-1].Pool(sample)
}

const (
	// Beyond chance, the recent noise is off by levelError of itself, and by partingError more where G is most of E‖g‖².
	levelError, partingError = 0.04, 0.2
	// The slope between batches is off by slopeError of itself, and by up to signalError more where G is most of E‖g‖².
	slopeError, signalError = 0.15, 0.7
	// Where batches show no slope, A's share is taken as 0, give or take unseenShare.
	unseenShare = 0.2
	// The course of ‖g‖² counts once it has fallen by plainFall in the last three quarters of the run.
	plainFall = 2
	// If it has swung by bursts without such a trend, no constant holds much of it.
	bursts = 30
	// sampleScatter is between the variance of a sample in many dimensions, near 0, and in one, which is 2.
	sampleScatter = 0.5
)

func (o *Online) present(fStar *float64) present {
	l := &o.Level
	now := present{
		Row: l.row(), gap: o.Losses.gap(l.Loss, fStar), mostGap: o.Losses.most(l.Loss), fStar: fStar,
		scatter: sampleScatter, skew: l.Scatter * l.Scatter,
	}
	signal := l.signal()
	second := l.Second / o.Growth
	chance := math.Sqrt(o.Moments.Stretches[0].Variance/(2*l.window())) / second
	now.noiseError = math.Hypot(math.Hypot(levelError*(1+3*l.Scatter)+partingError*signal, min(1, chance)), math.Sqrt(2*signal*l.Scatter*l.Share))
	value, standardError, isKnown := o.Slope.estimate()
	if !isKnown || l.Euclidean == 0 {
		return now
	}
	// If each sample's gradient scales with its loss, the slope over E‖g‖² is 2A/noise times 1 + G/E‖g‖².
	unit := l.Euclidean * (1 + signal)
	now.rise, standardError = max(0, value)/unit, standardError/unit
	now.riseError = math.Hypot(standardError, (slopeError+signalError*math.Pow(max(signal, o.Slope.Signal), 3))*now.rise)
	if now.rise <= 2*standardError {
		now.riseError = math.Hypot(now.riseError, unseenShare/now.gap.High)
	}
	swing, fall := o.Moments.swing(second)
	passing := 0.0
	if now.fallen = fall; fall > plainFall {
		passing = min(1, o.Moments.gap(second, nil).Best/second)
	}
	if fall < math.Sqrt(swing) && swing > bursts {
		now.fallen, passing = swing, 1
	}
	now.unexplained = max(0, passing-(now.rise+standardError)*now.gap.High)
	return now
}

// IsKnown reports whether there is a fit yet.
func (o *Online) IsKnown() bool { return o.Level.isKnown() }
