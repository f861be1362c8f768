package runlog

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unsafe"

	"github.com/estune/estune/pkg/chain"
)

// stepLine is the fields of a step event, as they are written.
type stepLine struct {
	step, samples          int64
	batchSize              int
	loss, stepSize, wanted chain.Value
	decision               chain.Decision
	noise                  chain.NoiseSample
	observation            chain.Observation
}

// targets says where the value of each key goes.
func (l *stepLine) targets() map[string]any {
	targets := map[string]any{
		"step": &l.step, "samples": &l.samples, "batch_size": &l.batchSize, "loss": &l.loss, "step_size": &l.stepSize,
		"wanted_step_size": &l.wanted, "next_batch_size": &l.decision.BatchSize, "noise_sample": &l.noise, "observation": &l.observation,
	}
	for _, f := range decisionFields {
		targets[f.name] = f.in(unsafe.Pointer(&l.decision)).Interface()
	}
	return targets
}

// stepParser reads step events into one reused Step.
type stepParser struct {
	fields stepLine
	step   Step
	byName map[string]*column
	// signals are the columns that have been read as one, and last is the column of the latest key.
	signals []*column
	last    *column
	// line counts the lines parsed, to tell which signals the present one lacks.
	line int
	// chain is the description of the chain in the present line, if it has one.
	chain []byte
}

// column is a key of the steps. One that is not reserved is a signal, or a field of the caller's logger.
type column struct {
	key        string
	isReserved bool
	target     any
	// next is the column that followed this one last time, which saves a hash for nearly every key.
	next *column

	signal  chain.Signal
	written []byte
	seenAt  int
}

var errTooManySignals = fmt.Errorf("the log has more than %d distinct signals", maxSignals)

func (p *stepParser) parse(o *object, event string, line []byte) (Record, error) {
	if p.byName == nil {
		p.byName, p.last = map[string]*column{}, &column{}
		targets := p.fields.targets()
		for name := range escapedSignals {
			p.byName[name] = &column{key: name, isReserved: true, target: targets[name]}
		}
	}
	p.fields, p.step.Observed, p.line, p.chain = stepLine{}, false, p.line+1, nil
	for key := range o.keys(line) {
		if err := p.parseField(o, key); err != nil {
			return Record{}, err
		}
	}
	l, in := &p.fields, &p.step.Input
	switch {
	case o.err != nil:
		if isForeignStep(line) {
			return Record{}, nil
		}
		return Record{}, fmt.Errorf("the step breaks off or has a value of the wrong kind, at or just after %.40q", o.key)
	case !l.stepSize.IsKnown() && !p.step.Observed:
		return Record{}, nil
	case l.step < 1 || l.batchSize < 1 || !l.stepSize.IsKnown() || (!l.loss.IsKnown() && event == EventStep):
		return Record{}, errors.New("a step needs step and batch_size of at least 1, loss and step_size")
	case !p.step.Observed:
		l.observation = chain.Observation{Loss: l.loss.Or(0), BatchSize: l.batchSize}
	}
	d := &l.decision
	d.Skip, d.StepSize, d.WantedStepSize = event == EventSkippedStep, l.stepSize.Or(0), l.wanted.Or(l.stepSize.Or(0))
	if d.BatchRule == "" && d.BatchReason != "" {
		d.BatchRule = string(chain.BatchScheduler) // The log is from before batch_rule, and does not say which.
	}
	if !in.Decision.Skip {
		in.LastStepSize = in.OwnUnits()
	}
	in.Decision, in.Noise, in.Observation = *d, l.noise, l.observation
	in.Step, in.Samples = l.step-1, max(0, l.samples-samplesUsed(in))
	p.forgetAbsentSignals()
	return Record{Event: event, Step: &p.step}, nil
}

// parseField leaves a value that cannot be read in o.err.
func (p *stepParser) parseField(o *object, key []byte) error {
	c := p.last.next
	if c == nil || c.key != string(key) {
		if c = p.byName[string(key)]; c == nil {
			if len(p.signals) >= maxSignals {
				return errTooManySignals
			}
			c = &column{key: string(key)}
			p.byName[c.key] = c
		}
	}
	if p.last.next, p.last = c, c; !c.isReserved {
		p.parseSignal(o, c)
		return nil
	}
	switch name, kind := c.key, o.decoder.PeekKind(); {
	case (name == "keep" || name == "go_back") && kind != 't', name == "batch_rule" && kind == '0':
		p.parseSignal(o, c) // A log from before these fields may have signals of their names.
	case c.target != nil && kind != 'n':
		p.step.Observed = p.step.Observed || name == "observation"
		o.decode(c.target)
	case name == "format" && kind == '0': // The caller's logger may have a field of this name, or of the next.
		var format int64
		o.decode(&format)
		return checkFormat(format)
	case name == "chain" && kind == '{':
		p.chain = o.value().Clone()
	default:
		o.value()
	}
	return nil
}

// isForeignStep reports whether a line that is no step of ours is whole, and merely uses the same event name.
func isForeignStep(line []byte) bool {
	isOurs := false
	isWhole := Members(line, func(key, _ []byte) { isOurs = isOurs || string(key) == "step_size" || string(key) == "observation" })
	return isWhole && !isOurs
}

// parseSignal puts a column's value on the board.
func (p *stepParser) parseSignal(o *object, c *column) {
	if c.seenAt == 0 {
		p.signals = append(p.signals, c)
	}
	written := o.value()
	// Most signals hold their value for many steps.
	if c.seenAt = p.line; o.err != nil || bytes.Equal(written, c.written) {
		return
	}
	var reading chain.Reading
	switch written.Kind() {
	case '"':
		if _, ok := c.signal.(chain.Label); !ok {
			c.signal = chain.NewLabel(c.signalName())
		}
		text, _ := jsontext.AppendUnquote(nil, written)
		reading.Label = string(text)
	case '0':
		if _, ok := c.signal.(chain.Number); !ok {
			c.signal = chain.NewNumber(c.signalName())
		}
		var x float64
		if x, o.err = strconv.ParseFloat(string(written), 64); o.err != nil {
			return
		}
		reading.Number = chain.Known(x)
	}
	if c.written, reading.Signal = append(c.written[:0], written...), c.signal; c.signal != nil {
		p.step.Signals.Put(reading)
	}
}

func (c *column) signalName() string {
	if plain := strings.TrimPrefix(c.key, signalPrefix); escapedSignals[plain] == c.key {
		return plain
	}
	return c.key
}

func (p *stepParser) forgetAbsentSignals() {
	for _, c := range p.signals {
		if c.seenAt != p.line && c.signal != nil {
			c.written = c.written[:0]
			p.step.Signals.Put(chain.Reading{Signal: c.signal})
		}
	}
}
