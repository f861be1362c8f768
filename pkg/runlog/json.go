package runlog

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"iter"
	"regexp"
	"strconv"
	"strings"

	"github.com/estune/estune/pkg/chain"
)

var (
	errWrongKind  = errors.New("a value is of the wrong kind")
	errIncomplete = errors.New("it is not a complete JSON object")
)

// lenient takes what other code may add to a logger's lines, or make of their numbers.
var lenient = json.JoinOptions(
	jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true),
	json.WithUnmarshalers(json.JoinUnmarshalers(
		json.UnmarshalFromFunc(readNumber), json.UnmarshalFromFunc(readValue), json.UnmarshalFromFunc(readMeasure),
		json.UnmarshalFromFunc(readCount[int]), json.UnmarshalFromFunc(readCount[int64]),
	)),
)

// readNumber refuses null, which would be read as 0.
func readNumber(d *jsontext.Decoder, x *float64) error {
	written, err := d.ReadValue()
	if err == nil {
		*x, err = strconv.ParseFloat(string(written), 64)
	}
	return err
}

func readValue(d *jsontext.Decoder, v *chain.Value) error {
	if d.PeekKind() == 'n' {
		return d.SkipValue()
	}
	var x float64
	err := readNumber(d, &x)
	*v = chain.Known(x)
	return err
}

// readCount reads a whole number that is not negative, also when a data-frame library has rewritten it as 32.0.
func readCount[T int | int64](d *jsontext.Decoder, n *T) error {
	written, err := d.ReadValue()
	if err != nil || written.Kind() == 'n' {
		return err
	}
	count, err := strconv.ParseUint(string(bytes.TrimSuffix(written, []byte(".0"))), 10, 63)
	*n = T(count)
	return err
}

// readMeasure passes over the names that it does not know.
func readMeasure(d *jsontext.Decoder, m *chain.Measure) error {
	written, err := d.ReadValue()
	if err != nil || written.Kind() != '[' {
		return errWrongKind
	}
	for name := range bytes.SplitSeq(written, []byte(`"`)) {
		for i, known := range measureNames(^chain.Measure(0)) {
			if known == string(name) {
				*m |= 1 << i
			}
		}
	}
	return nil
}

// object reads one line after another, each a JSON object, in the same memory.
type object struct {
	decoder jsontext.Decoder
	source  bytes.Buffer
	key     []byte
	// err is the first fault of the present line.
	err error
}

// keys yields the keys of a line, up to its first fault. The caller takes each one's value, with value or decode.
func (o *object) keys(line []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		d := &o.decoder
		o.source, o.key, o.err = *bytes.NewBuffer(line), o.key[:0], nil
		d.Reset(&o.source, lenient)
		if open, _ := d.ReadToken(); open.Kind() != '{' {
			o.err = errWrongKind
		}
		for o.err == nil && d.PeekKind() == '"' {
			if quoted := o.value(); bytes.IndexByte(quoted, '\\') >= 0 {
				o.key, _ = jsontext.AppendUnquote(o.key[:0], quoted) // Invalid UTF-8 is replaced.
			} else if o.err == nil {
				o.key = append(o.key[:0], quoted[1:len(quoted)-1]...)
			}
			if o.err == nil && !yield(o.key) {
				return
			}
		}
		if o.err == nil {
			_, o.err = d.ReadToken()
		}
		if o.err == nil && len(bytes.TrimSpace(d.UnreadBuffer())) > 0 {
			o.err = errIncomplete
		}
	}
}

func (o *object) value() (written jsontext.Value) {
	written, o.err = o.decoder.ReadValue()
	return written
}

// decode spares the commonest types the library's search for their function.
func (o *object) decode(target any) {
	switch target := target.(type) {
	case *chain.Value:
		o.err = readValue(&o.decoder, target)
	case *int:
		o.err = readCount(&o.decoder, target)
	case *int64:
		o.err = readCount(&o.decoder, target)
	default:
		o.err = json.UnmarshalDecode(&o.decoder, target)
	}
}

// Members calls visit with each key of the JSON object on a line, and its value as it is written. It reports whether
// the line was one whole object.
func Members(line []byte, visit func(key, value []byte)) bool {
	var o object
	for key := range o.keys(line) {
		if value := o.value(); o.err == nil {
			visit(key, value)
		}
	}
	return o.err == nil
}

var stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|(?i:[-+]?\b(?:nan|inf(?:inity)?)\b)`)

// QuoteNonFinite turns the bare NaN and Infinity that Python's json module and printf write into JSON strings.
func QuoteNonFinite(line []byte) []byte {
	return stringOrNonFinite.ReplaceAllFunc(line, func(match []byte) []byte {
		if match[0] == '"' {
			return match
		}
		return strconv.AppendQuote(nil, strings.Replace(strings.ToLower(string(match)), "-nan", "nan", 1))
	})
}
