package analysis

import (
	"cmp"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/signals"
)

// Record is how a log's fit fared against what the run went on to do.
type Record struct {
	// Named is the steps after the first 200 that have a regime.
	Named Tally `json:"named"`
	// Close is the windows of 50 steps whose fitted second moment is within a third of the measured one.
	Close Tally `json:"windows_within_a_third"`
	// Error is the median relative error of the constants of a window's start over that window. BoundedError is the same
	// for bounded variance, E‖g‖² = G + σ², with the σ² of the window before.
	Error        chain.Value `json:"error_one_window_ahead,omitzero"`
	BoundedError chain.Value `json:"bounded_variance_error,omitzero"`
	// Claims holds, by regime, the windows whose claim came true when the run was four times as long.
	Claims map[string]Tally `json:"claims,omitempty"`
}

// Tally counts the cases in which something held.
type Tally struct {
	Held int `json:"held"`
	Of   int `json:"of"`
}

func (t Tally) with(held bool) Tally {
	if t.Of++; held {
		t.Held++
	}
	return t
}

const (
	windowSteps, settlingSteps = 50, 200
	// A claim is judged when the run has seen later times the samples.
	later = 4
)

// cameTrue judges a regime by the factors by which the noise and the noise scale have changed.
var cameTrue = map[string]func(noise, scale float64) bool{
	signals.RegimeSuboptimality: func(noise, _ float64) bool { return noise < 0.75 },
	signals.RegimeGeometry:      func(_, scale float64) bool { return scale > 1.0/3 && scale < 3 },
	signals.RegimeBaseline:      func(noise, _ float64) bool { return noise > 0.5 },
}

// window holds means over its steps, and the regime at its end.
type window struct {
	steps, samples               float64
	loss, grad, measured, fitted float64
	noise, scale                 float64
	regime                       string
}

// recorder keeps a Record as the steps come.
type recorder struct {
	record Record
	norm   es.MetricNorm
	// fitted is the latest step's fit of ‖g‖², and batch its effective size.
	fitted, batch float64
	open, last    window
	// start is the fit that the open window began with. It is unknown once the batch size has changed.
	start                 es.Fit
	hasStart              bool
	windows               thinned[window]
	errors, boundedErrors thinned[float64]
}

func (r *recorder) add(in *chain.Input, board *chain.Board) {
	w, batch, measured := &r.open, es.EffectiveBatch(&in.Observation), r.norm.Of(in)
	w.regime = cmp.Or(board.Label(signals.Regime), signals.RegimeUndetermined)
	if in.Step >= settlingSteps {
		r.record.Named = r.record.Named.with(w.regime != signals.RegimeUndetermined)
	}
	if batch != r.batch {
		r.hasStart = false
	} else if r.fitted > 0 {
		scale := board.Number(signals.NoiseScale).Or(0)
		w.steps++
		mean := func(to *float64, x float64) { *to += (x - *to) / w.steps }
		mean(&w.samples, float64(in.Samples))
		mean(&w.loss, in.Observation.Loss)
		mean(&w.grad, board.Number(signals.FullGradNormSq).Or(0))
		mean(&w.measured, measured)
		mean(&w.fitted, r.fitted)
		mean(&w.noise, measured*batch*scale/(batch+scale))
		mean(&w.scale, scale)
	}
	r.fitted, r.batch = board.Number(signals.FittedSecondMoment).Or(0), batch
	if w.steps == windowSteps {
		r.close(in.Step)
		r.start, r.hasStart = es.ReadFit(board)
	}
}

func (r *recorder) close(step int64) {
	w := r.open
	r.record.Close = r.record.Close.with(math.Abs(w.fitted-w.measured) <= w.measured/3)
	ahead, hasAhead := ratio(math.Abs(r.start.SecondMoment(w.loss, w.grad)-w.measured), w.measured)
	bounded, hasBounded := ratio(math.Abs(w.grad+r.last.noise/r.batch-w.measured), w.measured)
	if r.hasStart && hasAhead && hasBounded {
		r.errors.add(ahead)
		r.boundedErrors.add(bounded)
	}
	if step >= settlingSteps {
		r.windows.add(w)
	}
	r.last, r.open = w, window{}
}

func (r *recorder) finish() *Record {
	if r.record.Close.Of == 0 {
		return nil
	}
	record, windows := r.record, r.windows.kept
	record.Error, record.BoundedError, record.Claims = median(r.errors.kept), median(r.boundedErrors.kept), map[string]Tally{}
	for _, w := range windows {
		i, _ := slices.BinarySearchFunc(windows, later*w.samples, func(w window, samples float64) int { return cmp.Compare(w.samples, samples) })
		if judge, isNamed := cameTrue[w.regime]; isNamed && i < len(windows) {
			record.Claims[w.regime] = record.Claims[w.regime].with(judge(windows[i].noise/w.noise, windows[i].scale/w.scale))
		}
	}
	return &record
}

func median(values []float64) chain.Value {
	if len(values) == 0 {
		return chain.Value{}
	}
	slices.Sort(values)
	return chain.Known(values[len(values)/2])
}
