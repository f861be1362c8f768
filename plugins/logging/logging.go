// Package logging is the sink that writes a run's steps and events to the caller's own zerolog logger.
package logging

import (
	"strconv"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "logging"

// state is what changes are measured against.
type state struct {
	// Begun says that a step has been written, and with it the log's format and chain.
	Begun     bool   `json:"begun"`
	Regime    string `json:"regime"`
	Limit     string `json:"limit"`
	BatchSize int    `json:"batch_size"`
}

// Plugin logs steps and notices at level info, and trouble at level warn. It does not allocate.
type Plugin struct {
	chain.JSONState[state]
	logger  zerolog.Logger
	record  []byte
	message []byte
}

// New returns a sink that writes to logger. The first step carries record, if there is one: the JSON from which a
// replay can build the chain again.
func New(logger zerolog.Logger, record []byte) *Plugin {
	return &Plugin{logger: logger, record: record}
}

// Spec describes the plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Sink, StateVersion: 1, Uses: []chain.Signal{signals.Regime},
		Doc: "Logs every step, every change of regime, batch or binding limit, and the other plugins' events.",
	}
}

// Step logs one step, and then what happened in it.
func (p *Plugin) Step(in *chain.Input, _ *chain.Output) error {
	if e := p.logger.Info(); e.Enabled() {
		e.Str("event", runlog.StepEvent(in))
		if !p.State.Begun {
			e.Int("format", runlog.Format)
			if p.record != nil {
				e.RawJSON("chain", p.record)
			}
			p.State.Begun = true
		}
		runlog.ObservationFields(runlog.StepFields(e, in), in).Send()
		if !in.Decision.Skip {
			p.logRegime(in)
			p.logBatch(in)
			p.logLimit(in)
		}
	}
	for _, event := range in.Events {
		e := p.notice(levelOf(event), event.Name, in)
		if event.Plugin != "" {
			e.Str("plugin", event.Plugin)
		}
		e.Str("message", event.Message).Send()
	}
	return nil
}

func levelOf(event chain.Event) zerolog.Level {
	if event.IsWarning() || event.Name == chain.EventSkip {
		return zerolog.WarnLevel
	}
	return zerolog.InfoLevel
}

func (p *Plugin) logRegime(in *chain.Input) {
	from, to := p.State.Regime, in.Signals.Label(signals.Regime)
	if from == "" {
		from = signals.RegimeUndetermined
	}
	if to == "" || to == from {
		return
	}
	p.State.Regime = to
	e := p.notice(zerolog.InfoLevel, runlog.EventRegimeChange, in).Str("from", from).Str("to", to)
	p.send(e, "", "the noise regime changed from ", from, " to ", to)
}

func (p *Plugin) logBatch(in *chain.Input) {
	d := &in.Decision
	if p.State.BatchSize == 0 {
		p.State.BatchSize = in.Observation.BatchSize
	}
	if !d.AsksForBatch() || d.BatchSize == p.State.BatchSize {
		return
	}
	from := p.State.BatchSize
	p.State.BatchSize = d.BatchSize
	e := p.notice(zerolog.InfoLevel, runlog.EventBatchChange, in).Int("from", from).Int("to", d.BatchSize)
	p.message = strconv.AppendInt(append(p.message, "the batch size changes from "...), int64(from), 10)
	p.message = strconv.AppendInt(append(p.message, " to "...), int64(d.BatchSize), 10)
	p.send(e, d.BatchReason)
}

func (p *Plugin) logLimit(in *chain.Input) {
	d, before, now := &in.Decision, p.State.Limit, ""
	if d.Limited() {
		now = d.StepRule
	}
	if now == before {
		return
	}
	p.State.Limit = now
	if before != "" {
		reason := "the wanted step is within the limit"
		if now != "" {
			reason = "another limit is tighter"
		}
		p.send(p.limitNotice(runlog.EventLimitReleased, before, in), reason, before, " no longer limits the step")
	}
	if now != "" {
		p.send(p.limitNotice(runlog.EventLimitBinding, now, in), d.StepReason, now, " limits the step")
	}
}

func (p *Plugin) limitNotice(event, limit string, in *chain.Input) *zerolog.Event {
	return p.notice(zerolog.InfoLevel, event, in).Str("plugin", limit).
		Float64("step_size", in.Decision.StepSize).Float64("wanted_step_size", in.Decision.WantedStepSize)
}

func (p *Plugin) notice(level zerolog.Level, event string, in *chain.Input) *zerolog.Event {
	return p.logger.WithLevel(level).Str("event", event).Int64("step", in.Step+1)
}

// send ends an event with its reason, if it has one, and with the message so far, words and that reason.
func (p *Plugin) send(e *zerolog.Event, reason string, words ...string) {
	for _, word := range words {
		p.message = append(p.message, word...)
	}
	if reason != "" {
		e.Str("reason", reason)
		p.message = append(append(p.message, ": "...), reason...)
	}
	e.Bytes("message", p.message).Send()
	p.message = p.message[:0]
}
