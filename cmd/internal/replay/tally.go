package replay

import (
	"fmt"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// parts are the parts of a decision that are compared, under their names in the log.
var parts = [...]string{"step_size", "step_rule", "next_batch_size", "measure", "go_back", "skip", "stop"}

func partsOf(d *chain.Decision) [len(parts)]any {
	return [...]any{d.StepSize, d.StepRule, d.BatchSize, d.Measure, d.GoBack, d.Skip, d.Stop}
}

// tally builds a Summary step by step.
type tally struct {
	Summary
	differences [len(parts)]Difference
	// logRatio sums the logarithms of as many step ratios as there are in ratios.
	logRatio float64
	ratios   int64
	// lastMeasure and lastSignals are those of the latest recorded step.
	lastMeasure chain.Measure
	lastSignals []chain.Reading
	unanswered  chain.Measure
}

func (t *tally) note(format string, args ...any) {
	t.Notes = append(t.Notes, fmt.Sprintf(format, args...))
}

func (t *tally) add(recorded, replayed *chain.Input) {
	was, is, step := &recorded.Decision, &replayed.Decision, recorded.Step+1
	if t.Steps > 0 {
		t.unanswered |= replayed.Requested &^ t.lastMeasure
	}
	t.unanswered |= replayed.Requested & chain.MeasureSampleGrads
	t.Steps++
	t.lastMeasure, t.lastSignals = was.Measure, slices.AppendSeq(t.lastSignals[:0], recorded.Signals.All())
	if was.StepSize > 0 && is.StepSize > 0 {
		t.addRatio(is.StepSize/was.StepSize, step)
	}
	if is.Stop && !was.Stop {
		t.StoppedAt, t.StopReason = step, is.StopReason
	}
	before, after := partsOf(was), partsOf(is)
	if before == after {
		return
	}
	t.Differing++
	for i, name := range parts {
		if d := &t.differences[i]; before[i] != after[i] {
			if d.Steps == 0 {
				*d = Difference{Field: name, First: step, Recorded: before[i], Replayed: after[i]}
			}
			d.Steps, d.Last = d.Steps+1, step
		}
	}
}

func (t *tally) addRatio(ratio float64, step int64) {
	if ratio == 0 || math.IsInf(ratio, 0) {
		return
	}
	r := &t.StepRatio
	if t.ratios++; t.ratios == 1 || ratio < r.Least {
		r.Least, r.LeastAt = ratio, step
	}
	if ratio > r.Most {
		r.Most, r.MostAt = ratio, step
	}
	t.logRatio += math.Log(ratio)
}

func (t *tally) finish(last *chain.Input) *Summary {
	t.Differences = append([]Difference{}, slices.DeleteFunc(t.differences[:], func(d Difference) bool { return d.Steps == 0 })...)
	if t.ratios > 0 {
		t.StepRatio.Mean = math.Exp(t.logRatio / float64(t.ratios))
	}
	if t.unanswered != 0 {
		t.note("the chain asked for measurements that the log lacks at some steps, and went without them: %v", t.unanswered.Names())
	}
	for is := range last.Signals.All() {
		var was chain.Reading
		if i := slices.IndexFunc(t.lastSignals, func(r chain.Reading) bool { return r.Signal == is.Signal }); i >= 0 {
			was = t.lastSignals[i]
		}
		if was != is {
			t.Signals = append(t.Signals, SignalChange{Name: is.Signal.Name(), Recorded: valueOf(was), Replayed: valueOf(is)})
		}
	}
	return &t.Summary
}

func valueOf(r chain.Reading) any {
	if x, ok := r.Number.Get(); ok {
		return x
	}
	if r.Label != "" {
		return r.Label
	}
	return nil
}
