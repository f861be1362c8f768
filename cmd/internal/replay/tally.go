package replay

import (
	"fmt"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// parts are the parts of a decision that are compared, under their names in the log.
var parts = [...]struct {
	name    string
	differs func(a, b *chain.Decision) bool
	value   func(d *chain.Decision) any
}{
	{
		"step_size", func(a, b *chain.Decision) bool { return a.StepSize != b.StepSize },
		func(d *chain.Decision) any { return d.StepSize },
	},
	{
		"step_rule", func(a, b *chain.Decision) bool { return a.StepRule != b.StepRule },
		func(d *chain.Decision) any { return d.StepRule },
	},
	{
		"next_batch_size", func(a, b *chain.Decision) bool { return a.BatchSize != b.BatchSize },
		func(d *chain.Decision) any { return d.BatchSize },
	},
	{
		"measure", func(a, b *chain.Decision) bool { return a.Measure != b.Measure },
		func(d *chain.Decision) any { return d.Measure.Names() },
	},
	{"go_back", func(a, b *chain.Decision) bool { return a.GoBack != b.GoBack }, func(d *chain.Decision) any { return d.GoBack }},
	{"skip", func(a, b *chain.Decision) bool { return a.Skip != b.Skip }, func(d *chain.Decision) any { return d.Skip }},
	{"stop", func(a, b *chain.Decision) bool { return a.Stop != b.Stop }, func(d *chain.Decision) any { return d.Stop }},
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
	differs := false
	for i := range parts {
		part, d := &parts[i], &t.differences[i]
		if !part.differs(was, is) {
			continue
		}
		if d.Steps == 0 {
			*d = Difference{Field: part.name, First: step, Recorded: part.value(was), Replayed: part.value(is)}
		}
		d.Steps, d.Last, differs = d.Steps+1, step, true
	}
	if differs {
		t.Differing++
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
