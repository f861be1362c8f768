package pipe

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/reduce"
	"github.com/estune/estune/pkg/runlog"
)

// request is one line of input: a command, or else a step. Its own fields hide those of the Observation that a line
// may leave out, or may write in more ways than one.
type request struct {
	chain.Observation
	Loss        chain.Value `json:"loss"`
	BatchSize   chain.Value `json:"batch_size"`
	GradNormSq  chain.Value `json:"grad_norm_sq"`
	SampleGrads [][]float64 `json:"sample_grads"`
	// SampleGradNormSq is PartNormSq where every sample is a part.
	SampleGradNormSq chain.Value `json:"sample_grad_norm_sq"`
	Notes            []note      `json:"notes"`

	Command string `json:"command"`
	State   string `json:"state"`
	Size    int64  `json:"size"`
	evaluation
}

// note is an event of the loop's own, for the log.
type note struct {
	Name    string `json:"name"`
	Message string `json:"message"`
	Once    bool   `json:"once"`
}

var decoding = json.JoinOptions(
	json.RejectUnknownMembers(true),
	json.MatchCaseInsensitiveNames(true),
	json.WithUnmarshalers(json.JoinUnmarshalers(json.UnmarshalFromFunc(readValue), json.UnmarshalFromFunc(readNumber))),
)

func readValue(d *jsontext.Decoder, v *chain.Value) error {
	if d.PeekKind() == 'n' {
		return d.SkipValue()
	}
	var x float64
	err := readNumber(d, &x)
	*v = chain.Known(x)
	return err
}

var errNotNumber = errors.New("it must be a number")

// readNumber also takes the names that languages give to NaN and the infinities, in quotes.
func readNumber(d *jsontext.Decoder, x *float64) error {
	if kind := d.PeekKind(); kind == '[' || kind == '{' {
		return errNotNumber
	}
	raw, err := d.ReadValue()
	if err != nil {
		return err
	}
	if raw.Kind() == '0' {
		*x, _ = strconv.ParseFloat(string(raw), 64) // Out of range is an infinity.
		return nil
	}
	if *x, err = strconv.ParseFloat(strings.Trim(string(raw), `"`), 64); err != nil || math.Abs(*x) <= math.MaxFloat64 {
		return errNotNumber
	}
	return nil
}

func (r *request) decode(line []byte) error {
	if !bytes.HasPrefix(bytes.TrimSpace(line), []byte("{")) {
		return errors.New("the line is not a JSON object")
	}
	*r = request{}
	err := json.Unmarshal(line, r, decoding)
	if _, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		*r = request{}
		err = json.Unmarshal(runlog.QuoteNonFinite(line), r, decoding)
	}
	return explain(err)
}

// explain words a decoding error for someone who does not know the Go types behind it.
func explain(err error) error {
	if err == nil {
		return nil
	}
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("the line is not valid JSON: %w, at byte %d", syntax.Err, syntax.ByteOffset)
	}
	semantic, ok := errors.AsType[*json.SemanticError](err)
	if !ok {
		return err
	}
	field := strings.ReplaceAll(strings.TrimPrefix(string(semantic.JSONPointer), "/"), "/", ".")
	if errors.Is(err, json.ErrUnknownName) {
		return fmt.Errorf("unknown field %.80q", field)
	}
	return fmt.Errorf("%.80s must be %s", field, describe(semantic.GoType))
}

func describe(t reflect.Type) string {
	switch {
	case t == nil || t.Kind() == reflect.Pointer: // readValue and readNumber are handed pointers.
		return "a number"
	case t == reflect.TypeFor[chain.Floats]():
		return "a list of numbers, or base64 of float32 values"
	case t.Kind() == reflect.Slice:
		return "a list"
	case t.Kind() == reflect.Struct:
		return "an object"
	case t.Kind() == reflect.Bool:
		return "true or false"
	case t.Kind() == reflect.String:
		return "a string"
	default:
		return "a whole number"
	}
}

// observation returns the step that the line reports. The chain checks the ranges.
func (r *request) observation() (*chain.Observation, error) {
	o := &r.Observation
	size, hasSize := r.BatchSize.Get()
	if size != math.Trunc(size) || math.Abs(size) > chain.MaxBatchSize {
		return nil, fmt.Errorf("batch_size is %g; it must be a whole number between 1 and %d", size, chain.MaxBatchSize)
	}
	o.Loss, o.BatchSize, o.GradNormSq = r.Loss.Or(0), int(size), r.GradNormSq.Or(0)
	for _, n := range r.Notes {
		if n.Name == "" || isLogEvent(n.Name) {
			return nil, fmt.Errorf("a note cannot have the name %q", n.Name)
		}
	}
	switch {
	case r.State != "":
		return nil, errors.New(`state belongs with "command": "restore"`)
	case r.Size != 0:
		return nil, errors.New(`size belongs with "command": "places", or in raw`)
	case !r.Loss.IsKnown() && !o.NonFinite:
		return nil, errors.New("loss is missing")
	case r.SampleGrads != nil:
		if err := r.takeSampleGrads(); err != nil {
			return nil, err
		}
	case !r.GradNormSq.IsKnown() && !o.NonFinite:
		return nil, errors.New("a step needs sample_grads, or batch_size and grad_norm_sq")
	case !hasSize:
		return nil, errors.New("batch_size is missing")
	}
	if r.SampleGradNormSq.IsKnown() {
		if o.Parts != 0 || o.PartNormSq.IsKnown() {
			return nil, errors.New("sample_grad_norm_sq cannot be given with parts or part_norm_sq, or with sample_grads alone")
		}
		o.Parts, o.PartNormSq = o.BatchSize, r.SampleGradNormSq
	}
	return o, nil
}

func (r *request) takeSampleGrads() error {
	o, grads := &r.Observation, r.SampleGrads
	switch {
	case len(grads) == 0 || len(grads[0]) == 0:
		return errors.New("sample_grads is empty")
	case r.BatchSize.IsKnown() && o.BatchSize != len(grads):
		return fmt.Errorf("batch_size is %d, but sample_grads has %d gradients", o.BatchSize, len(grads))
	case o.Optimizer.Preconditioned && !r.GradNormSq.IsKnown():
		return errors.New("sample_grads do not show a preconditioned optimizer's metric; report the norms as well")
	}
	for i, g := range grads {
		if len(g) != len(grads[0]) {
			return fmt.Errorf("gradient %d of sample_grads has %d values, but the first has %d", i+1, len(g), len(grads[0]))
		}
	}
	if o.SampleGrads, o.BatchSize = grads, len(grads); r.GradNormSq.IsKnown() {
		return nil // The loop has measured the norms itself, and only passes the gradients on.
	}
	var batch reduce.Batch[float64]
	moments, err := batch.Finish(make([]float64, len(grads[0])), reduce.Parts[float64]{Grads: grads})
	moments.Fill(o)
	return err
}
