package runlog

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"

	"github.com/estune/estune/pkg/chain"
)

// The limits of a Reader. A log may have any number of lines.
const (
	// MaxLine is the longest line, in bytes. A step takes about a thousand.
	MaxLine = 4 << 20
	// maxSignals is the number of distinct signals in one log.
	maxSignals = 1024
)

// ErrDamaged is wrapped by the error for a line that holds one of the log's events and cannot be read. Reading may
// go on after it.
var ErrDamaged = errors.New("damaged")

// Record is one event of a log. Exactly one of its pointers is set, and is valid until the next Record is read.
type Record struct {
	// Event is the event's name, and Line its line in the file.
	Event string
	Line  int

	Start       *Start
	Step        *Step
	Eval        *Eval
	Measurement *Measurement
	End         *End
	Notice      *Notice
}

// Step is a "step" or a "skipped_step" as the logging plugin saw it, but for Requested and Events. So Input.Step and
// Input.Samples count the updates before it.
type Step struct {
	chain.Input
	// Observed says that the line had the whole observation. If not, only its Loss and BatchSize are set.
	Observed bool
}

// Notice is an event in words, such as a change of regime.
type Notice struct {
	// Step is the number of the step in which it happened, from 1.
	Step    int64  `json:"step"`
	Plugin  string `json:"plugin"`
	Message string `json:"message"`
}

// Reader streams the events of a log. It passes over blank lines, the lines that other code wrote to the same logger,
// and a last line that was cut off.
type Reader struct {
	lines  *Lines
	object object
	steps  stepParser
	cutOff bool
	// started says that a start event has come since the last step; held is a step that waits behind one.
	started bool
	held    Record
}

// NewReader reads a log from r.
func NewReader(r io.Reader) *Reader { return &Reader{lines: NewLines(r, MaxLine)} }

// CutOff reports whether the last line was incomplete, and so left out.
func (r *Reader) CutOff() bool { return r.cutOff }

// All yields the remaining events. It ends after an error, unless that is ErrDamaged.
func (r *Reader) All() iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for {
			record, err := r.Next()
			if errors.Is(err, io.EOF) || !yield(record, err) || (err != nil && !errors.Is(err, ErrDamaged)) {
				return
			}
		}
	}
}

// Next returns the next event, or io.EOF after the last. A log that only the logging plugin wrote has no start event,
// so one is made from the chain that its first step describes.
func (r *Reader) Next() (Record, error) {
	if held := r.held; held.Step != nil {
		r.held = Record{}
		return held, nil
	}
	record, err := r.read()
	switch {
	case record.Start != nil:
		r.started = true
	case record.Step != nil && r.steps.chain != nil && !r.started:
		r.held = record
		return Record{Event: EventStart, Line: record.Line, Start: &Start{Chain: r.steps.chain}}, nil
	case record.Step != nil:
		r.started = false
	}
	return record, err
}

var lastComma = regexp.MustCompile(`,\s*\}$`)

func (r *Reader) read() (Record, error) {
	for {
		line, err := r.lines.Next()
		if err != nil {
			return Record{}, err
		}
		// What comes before the object may be a container's timestamp, a progress bar or a joined file's byte order mark.
		line = bytes.TrimRight(line[max(0, bytes.IndexByte(line, '{')):], ", \t")
		record, err := r.parse(line)
		if r.object.err != nil && bytes.HasPrefix(line, []byte("{")) {
			line = lastComma.ReplaceAll(QuoteNonFinite(line), []byte("}"))
			record, err = r.parse(line)
		}
		var later laterFormat
		switch {
		case errors.As(err, &later):
			return Record{}, later
		case err != nil && !jsontext.Value(line).IsValid(lenient) && r.atEnd():
			r.cutOff = true
			return Record{}, io.EOF
		case err != nil:
			return Record{}, fmt.Errorf("line %d is %w: %w", r.lines.Number(), ErrDamaged, err)
		case record.Event != "":
			record.Line = r.lines.Number()
			return record, nil
		}
	}
}

// atEnd reports whether nothing but a line ending is left. An editor adds one to a file that was cut off.
func (r *Reader) atEnd() bool {
	rest, err := r.lines.source.Peek(len("\n\r\n\r\n"))
	return errors.Is(err, io.EOF) && len(bytes.TrimSpace(rest)) == 0
}

type laterFormat int64

func (f laterFormat) Error() string {
	return fmt.Sprintf("the log has format %d, and this release reads up to format %d; use a later estune", int64(f), Format)
}

func checkFormat(format int64) error {
	if format > Format {
		return laterFormat(format)
	}
	return nil
}

// parse returns the zero Record for a foreign line.
func (r *Reader) parse(line []byte) (Record, error) {
	o := &r.object
	if bytes.HasPrefix(line, []byte(`{"level":"info","event":"step",`)) { // As nearly every line does.
		return r.steps.parse(o, EventStep, line)
	}
	var event string
	for key := range o.keys(line) {
		if string(key) == "event" && o.decoder.PeekKind() == '"' {
			o.decode(&event)
			break
		}
		o.value()
	}
	switch {
	case event == EventStep || event == EventSkippedStep:
		return r.steps.parse(o, event, line)
	case event != "":
		return r.parseRare(event, line)
	case o.err != nil && !r.lines.Ended() && bytes.HasPrefix(line, []byte("{")):
		return Record{}, errIncomplete
	}
	return Record{}, nil
}

// parseRare reads any event but a step. The caller's own code may use the same names, so each is known by a field.
func (r *Reader) parseRare(event string, line []byte) (Record, error) {
	o, has := &r.object, map[string]bool{}
	var format int64
	for key := range o.keys(line) {
		if string(key) == "format" && o.decoder.PeekKind() == '0' {
			o.decode(&format)
		} else {
			has[string(key)] = o.value().Kind() != 'n'
		}
	}
	record := Record{Event: event}
	var target any
	switch {
	case o.err != nil && (has["step"] || format > 0 || !r.lines.Ended()):
		return Record{}, errIncomplete
	case event == EventStart && format > 0:
		if err := checkFormat(format); err != nil {
			return Record{}, err
		}
		err := json.Unmarshal(line, &record.Start, lenient)
		if !has["chain"] {
			record.Start.Chain = nil // It may be null.
		}
		return record, err
	case !has["step"]:
		return Record{}, nil
	case event == EventMeasurement && has["loss"] && has["full_grad_norm_sq"] && has["grad_second_moment"]:
		target = &record.Measurement
	case event == EventEval && (has["train_loss"] || has["test_loss"] || has["test_accuracy"]):
		target = &record.Eval
	case event == EventEnd && has["samples"]:
		target = &record.End
	case has["message"] && json.Unmarshal(line, &record.Notice, lenient) == nil:
		return record, nil
	default:
		return Record{}, nil
	}
	return record, json.Unmarshal(line, target, lenient)
}
