package runlog

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/estune/estune/pkg/chain"
)

// stepParser reads step events into one reused Step.
type stepParser struct {
	step    Step
	byName  map[string]*column
	columns []*column
	// line counts the lines parsed, to tell which signals the present one lacks.
	line int
	// chain is the description of the chain in the present line, if it has one.
	chain []byte
}

// column is a key that a step event does not define: a signal, or a field of the caller's logger.
type column struct {
	key     string
	signal  chain.Signal
	written []byte
	seenAt  int
	// next is the column that followed this one last time, which saves a hash for nearly every signal.
	next *column
}

var errTooManySignals = fmt.Errorf("the log has more than %d distinct signals", MaxSignals)

func (p *stepParser) parse(event string, line []byte) (Record, error) {
	s := scanner{text: line, plain: bytes.IndexByte(line, '\\') < 0}
	in := &p.step.Input
	previous, d := in.Decision, &in.Decision
	*d, in.Observation, in.Noise = chain.Decision{Skip: event == EventSkippedStep}, chain.Observation{}, chain.NoiseSample{}
	in.Step, in.Samples, p.step.Observed = 0, 0, false
	p.line, p.chain = p.line+1, nil

	var (
		loss, stepSize, wanted chain.Value
		batchSize              int
		last                   *column
		field                  []byte
		err                    error
	)
	for key := range s.members() {
		switch field = key; string(key) {
		case "event", "level", "time", "caller", "message", "error", "skip":
			s.value()
		case "format":
			// The caller's logger may have a field of this name.
			if c := s.peek(); c < '0' || c > '9' {
				s.value()
			} else if err := checkFormat(s.count()); err != nil {
				return Record{}, err
			}
		case "chain":
			if described := s.value(); bytes.HasPrefix(described, []byte("{")) {
				p.chain = described
			}
		case "step":
			in.Step = s.count()
		case "samples":
			in.Samples = s.count()
		case "loss":
			loss = s.optional()
		case "step_size":
			stepSize = s.optional()
		case "wanted_step_size":
			wanted = s.optional()
		case "batch_size":
			batchSize = int(s.count())
		case "next_batch_size":
			d.BatchSize = int(s.count())
		case "step_rule":
			d.StepRule = s.string(previous.StepRule)
		case "step_reason":
			d.StepReason = s.string(previous.StepReason)
		case "batch_rule":
			d.BatchRule = s.string(previous.BatchRule)
		case "batch_reason":
			d.BatchReason = s.string(previous.BatchReason)
		case "measure":
			d.Measure = parseMeasure(&s)
		case "keep", "go_back":
			if s.peek() != 't' {
				// A log may have a signal of this name, from before the field.
				if last, err = p.parseSignal(&s, key, last); err != nil {
					return Record{}, err
				}
			} else if s.bool(); string(key) == "keep" {
				d.Keep = true
			} else {
				d.GoBack = true
			}
		case "stop":
			d.Stop = s.bool()
		case "stop_reason":
			d.StopReason = s.string("")
		case "noise_sample":
			parseNoise(&s, &in.Noise)
		case "observation":
			p.step.Observed = true
			parseObservation(&s, &in.Observation)
		default:
			if last, err = p.parseSignal(&s, key, last); err != nil {
				return Record{}, err
			}
		}
	}
	switch {
	case s.failed || s.peek() != 0:
		if isForeignStep(line) {
			return Record{}, nil
		}
		return Record{}, fmt.Errorf("the step breaks off or has a value of the wrong kind, at or just after %.40q", field)
	case !stepSize.IsKnown() && !p.step.Observed:
		return Record{}, nil
	case in.Step < 1 || batchSize < 1 || !stepSize.IsKnown() || (!loss.IsKnown() && !d.Skip):
		return Record{}, errors.New("a step needs step and batch_size of at least 1, loss and step_size")
	}
	d.StepSize = stepSize.Or(0)
	d.WantedStepSize = wanted.Or(d.StepSize)
	if !p.step.Observed {
		in.Observation = chain.Observation{Loss: loss.Or(0), BatchSize: batchSize}
	}
	in.Step, in.Samples = in.Step-1, max(0, in.Samples-samplesUsed(in))
	p.forgetAbsentSignals()
	return Record{Event: event, Step: &p.step}, nil
}

// isForeignStep reports whether a line that is no step of ours is whole, and merely uses the same event name.
func isForeignStep(line []byte) bool {
	s := scanner{text: line}
	for key := range s.members() {
		if string(key) == "step_size" || string(key) == "observation" {
			return false
		}
		s.value()
	}
	return !s.failed && s.peek() == 0
}

func (p *stepParser) parseSignal(s *scanner, key []byte, last *column) (*column, error) {
	var c *column
	if last != nil && last.next != nil && last.next.key == string(key) {
		c = last.next
	} else if c = p.byName[string(key)]; c == nil {
		if len(p.columns) == MaxSignals {
			return nil, errTooManySignals
		}
		if p.byName == nil {
			p.byName = map[string]*column{}
		}
		c = &column{key: string(key)}
		p.byName[c.key], p.columns = c, append(p.columns, c)
	}
	if last != nil {
		last.next = c
	}
	c.seenAt = p.line
	// Most signals hold their value for many steps.
	if written := s.value(); !s.failed && !bytes.Equal(written, c.written) {
		c.written = append(c.written[:0], written...)
		if !p.store(c) {
			c.written = c.written[:0]
			s.fail()
		}
	}
	return c, nil
}

// store puts a column's value on the board, and reports whether it could be read.
func (p *stepParser) store(c *column) bool {
	name := c.key
	if plain, ok := strings.CutPrefix(name, signalPrefix); ok && isReserved(plain) {
		name = plain
	}
	s := scanner{text: c.written}
	var reading chain.Reading
	switch first := s.peek(); {
	case first == '"':
		if _, ok := c.signal.(chain.Label); !ok {
			c.signal = chain.NewLabel(name)
		}
		reading.Label = s.string("")
	case first == '-' || (first >= '0' && first <= '9'):
		if _, ok := c.signal.(chain.Number); !ok {
			c.signal = chain.NewNumber(name)
		}
		reading.Number = chain.Known(s.asFloat(c.written))
	}
	if reading.Signal = c.signal; c.signal != nil {
		p.step.Signals.Put(reading)
	}
	return !s.failed
}

func (p *stepParser) forgetAbsentSignals() {
	for _, c := range p.columns {
		if c.seenAt != p.line && c.signal != nil {
			c.written = c.written[:0]
			p.step.Signals.Put(chain.Reading{Signal: c.signal})
		}
	}
}

// parseMeasure passes over the names that it does not know.
func parseMeasure(s *scanner) (m chain.Measure) {
	known := measureNames(^m)
	for more := s.open('[', ']'); more; more = s.more(']') {
		name := s.unquoted()
		for i := range known {
			if known[i] == string(name) {
				m |= 1 << i
			}
		}
	}
	return m
}
