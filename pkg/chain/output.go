package chain

import (
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
)

// Output is a plugin's answer. It is empty when Step is called.
type Output struct {
	// StepSize is a StepScheduler's choice or the bound of a Limit or the Supervisor.
	StepSize Value
	// Average is a StepScheduler's, and counts only if the loop can average.
	Average Average
	// BatchSize is a BatchScheduler's choice; 0 keeps the batch.
	BatchSize int
	// Skip, from a Screen, drops the step.
	Skip bool
	// Keep and GoBack, from the Supervisor, are those of the Decision.
	Keep, GoBack bool
	// Stop asks the loop to end the run.
	Stop bool
	// Reason explains any of the above.
	Reason string
	// Measure is asked of the next step.
	Measure Measure
	// Events are passed to the sinks.
	Events []Event
	// Outlook is for loops that run ahead of the chain.
	Outlook Outlook

	numbers []numberWrite
	labels  []labelWrite
}

type numberWrite struct {
	signal Number
	value  Value
}

type labelWrite struct {
	signal Label
	value  string
}

// Set provides a numeric signal.
func (o *Output) Set(s Number, x float64) { o.SetValue(s, Known(x)) }

// SetValue provides a numeric signal that may be unknown.
func (o *Output) SetValue(s Number, v Value) { o.numbers = append(o.numbers, numberWrite{s, v}) }

// SetLabel provides a text signal.
func (o *Output) SetLabel(s Label, text string) { o.labels = append(o.labels, labelWrite{s, text}) }

// Emit reports something that happened, for the log.
func (o *Output) Emit(name, message string) {
	o.Events = append(o.Events, Event{Name: name, Message: message})
}

// Readings yields the signals that were set.
func (o *Output) Readings() iter.Seq[Reading] {
	return func(yield func(Reading) bool) {
		for _, w := range o.numbers {
			if !yield(Reading{Signal: w.signal, Number: w.value}) {
				return
			}
		}
		for _, w := range o.labels {
			if !yield(Reading{Signal: w.signal, Label: w.value}) {
				return
			}
		}
	}
}

// Reset empties o and keeps its memory.
func (o *Output) Reset() {
	o.StepSize, o.BatchSize, o.Skip, o.Stop, o.Reason, o.Measure = Value{}, 0, false, false, "", 0
	o.Average = Average{}
	o.Keep, o.GoBack, o.Outlook = false, false, Outlook{}
	o.Events, o.numbers, o.labels = o.Events[:0], o.numbers[:0], o.labels[:0]
}

// Check returns an error if a plugin with this Spec may not answer o.
func (o *Output) Check(spec *Spec) error {
	switch step := o.StepSize; {
	case step.known && spec.Role != StepScheduler && spec.Role != Limit && spec.Role != Supervisor:
		return fmt.Errorf("a %s cannot set the step size", spec.Role)
	case !IsFinite(step.number) || step.number < 0:
		return fmt.Errorf("it gave the step size %g", step.number)
	case o.BatchSize != 0 && spec.Role != BatchScheduler:
		return fmt.Errorf("a %s cannot set the batch size", spec.Role)
	case o.BatchSize < 0 || o.BatchSize > MaxBatchSize:
		return fmt.Errorf("it gave the batch size %d", o.BatchSize)
	case o.Skip && spec.Role != Screen:
		return fmt.Errorf("a %s cannot skip a step", spec.Role)
	case (o.Keep || o.GoBack) && spec.Role != Supervisor:
		return fmt.Errorf("a %s cannot keep the weights or go back to them", spec.Role)
	case math.IsNaN(o.Outlook.MaxLoss.number) || math.IsNaN(o.Outlook.MaxGradNormSq.number):
		return errors.New("its outlook has a bound that is not a number")
	case spec.Role == Sink && (o.Stop || o.Measure != 0 || len(o.Events) > 0):
		return fmt.Errorf("a %s cannot stop the run, ask for measurements or emit events", spec.Role)
	}
	for _, w := range o.numbers {
		if !declares(spec.Provides, w.signal.index) {
			return fmt.Errorf("it set the signal %q, which it does not declare", w.signal.name)
		}
		if !IsFinite(w.value.number) {
			return fmt.Errorf("it set the signal %q to %g", w.signal.name, w.value.number)
		}
	}
	for _, w := range o.labels {
		if !declares(spec.Provides, w.signal.index) {
			return fmt.Errorf("it set the signal %q, which it does not declare", w.signal.name)
		}
	}
	return o.Average.check(spec.Role)
}

func declares(signals []Signal, slot int) bool {
	return slices.ContainsFunc(signals, func(s Signal) bool { return s.slot() == slot })
}
