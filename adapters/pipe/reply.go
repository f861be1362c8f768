package pipe

import (
	"strconv"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
)

func (s *Server) replyError(err error) { s.replies.Log().Str("error", err.Error()).Send() }

type replyEvent struct {
	chain.Event
	Warning bool `json:"warning,omitzero"`
}

func (s *Server) replyStep(in *chain.Input) {
	e := s.replies.Log()
	if s.options.Terse {
		terseFields(e, in)
	} else {
		runlog.StepFields(e.Str("event", runlog.StepEvent(in)), in)
	}
	if len(in.Events) > 0 {
		events := make([]replyEvent, len(in.Events))
		for i, event := range in.Events {
			events[i] = replyEvent{event, event.IsWarning()}
		}
		e.Interface("events", events)
	}
	s.withPlan(e).Send()
}

func (s *Server) withPlan(e *zerolog.Event) *zerolog.Event {
	plan, ok := s.chain.Plan()
	if !ok || !s.options.Ahead {
		return e
	}
	fields := number(e.CreateDict().Int("steps", plan.Steps).Int("batch_size", plan.BatchSize), "step_size", plan.StepSize)
	if plan.ShrinkAbove > 0 {
		number(fields, "shrink_above", plan.ShrinkAbove)
	}
	if plan.OwnFactor > 0 {
		number(fields, "own_factor", plan.OwnFactor)
	}
	withAverage(fields, plan.Average)
	return e.Dict("plan", number(number(fields, "max_loss", plan.MaxLoss), "max_grad_norm_sq", plan.MaxGradNormSq))
}

func withAverage(e *zerolog.Event, a chain.Average) {
	if a.IsSet() {
		e.Dict("average", number(number(e.CreateDict(), "push", a.Push), "fade", a.Fade))
	}
}

func number(e *zerolog.Event, key string, x float64) *zerolog.Event {
	var digits [32]byte
	return e.RawJSON(key, strconv.AppendFloat(digits[:0], x, 'g', -1, 64))
}

// terseFields adds only what a loop must act on.
func terseFields(e *zerolog.Event, in *chain.Input) {
	d := &in.Decision
	number(e, "step_size", d.StepSize)
	if !d.Skip && d.AsksForBatch() {
		e.Int("next_batch_size", d.BatchSize)
	}
	withAverage(e, d.Average)
	if d.Measure != 0 {
		e.Strs("measure", d.Measure.Names())
	}
	if d.Skip {
		e.Bool("skip", true)
	}
	if d.Keep {
		e.Bool("keep", true)
	}
	if d.GoBack {
		e.Bool("go_back", true)
	}
	if d.Stop {
		e.Bool("stop", true).Str("stop_reason", d.StopReason)
	}
}

// replyStatus tells where the run stands, between two steps.
func (s *Server) replyStatus() {
	signals := map[string]any{}
	for reading := range s.chain.Last().Signals.All() {
		signals[reading.Signal.Name()] = reading.Label
		if x, ok := reading.Number.Get(); ok {
			signals[reading.Signal.Name()] = x
		}
	}
	e := s.replies.Log().Int("protocol", protocol).Int64("step", s.chain.Steps()).Int64("samples", s.chain.Samples())
	if size := s.chain.BatchSize(); size > 0 {
		e.Int("next_batch_size", size)
	}
	s.withPlan(e).Strs("measure", s.chain.Measure().Names()).Interface("signals", signals).Send()
}

// isLogEvent reports whether a note of this name would pass for one of the log's own records.
func isLogEvent(name string) bool {
	switch name {
	case runlog.EventStart, runlog.EventStep, runlog.EventSkippedStep, runlog.EventEval, runlog.EventMeasurement, runlog.EventEnd:
		return true
	}
	return false
}
