// Package table streams named columns of numbers from CSV or JSON lines, as people and spreadsheets save them.
package table

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/estune/estune/pkg/runlog"
)

// The limits of Read. A table may have any number of rows.
const (
	// MaxRow is the longest row, in bytes.
	MaxRow = runlog.MaxLine
	// MaxTitleLines is the number of lines that may stand above the header.
	MaxTitleLines = 1000
)

// lookahead is the number of rows from which the decimal mark is learned before the first is converted.
const lookahead = 1000

// Summary tells what Read found.
type Summary struct {
	// Rows counts the rows that were used.
	Rows int
	// Notes say, in sentences, what was left out.
	Notes []string
}

// record holds the text of a row's wanted cells. An empty one is missing.
type record struct {
	line  int
	cells []string
	// cutOff marks a last row that the end of the file has broken.
	cutOff bool
}

// source returns the next record, valid until the one after it, or io.EOF.
type source interface{ next() (record, error) }

// Read calls use with the named columns of each row, in their order, and stops at its first error. The names must be
// in lower snake case; the file's may differ in case, spaces and punctuation. values is valid during the call.
func Read(r io.Reader, columns []string, use func(values []float64) error) (Summary, error) {
	rows, marks, err := open(runlog.NewLines(r, MaxRow), columns)
	if err != nil {
		return Summary{}, err
	}
	c := converter{columns: columns, marks: marks, use: use, values: make([]float64, len(columns))}
	var head []record
	for len(head) < lookahead && err == nil {
		var row record
		if row, err = rows.next(); err == nil {
			head = append(head, c.marks.study(row))
		}
	}
	for _, row := range head {
		if err := c.convert(row); err != nil {
			return Summary{}, err
		}
	}
	for err == nil {
		var row record
		if row, err = rows.next(); err == nil {
			err = c.convert(row)
		}
	}
	if !errors.Is(err, io.EOF) {
		return Summary{}, err
	}
	return c.summary()
}

// open passes over the title, up to the header or to the first JSON object.
func open(lines *runlog.Lines, columns []string) (source, marks, error) {
	var nearest header
	for empty := true; ; {
		line, err := lines.Next()
		switch text := trim(line); {
		case errors.Is(err, io.EOF) && empty:
			return nil, marks{}, errors.New("the file is empty")
		case errors.Is(err, io.EOF) || lines.Number() > MaxTitleLines+1:
			return nil, marks{}, nearest.explain(columns)
		case err != nil:
			return nil, marks{}, err
		case len(text) == 0:
			continue
		case bytes.IndexByte(text, 0) >= 0 || bytes.HasPrefix(text, []byte("PK\x03\x04")):
			return nil, marks{}, errors.New("the file is not UTF-8 text, nor UTF-16 with a byte order mark; save it as CSV (UTF-8)")
		case text[0] == '{':
			return newObjects(lines, text, columns), marks{likely: '.'}, nil
		case text[0] == '[' && (len(text) == 1 || trim(text[1:])[0] == '{'):
			return nil, marks{}, errors.New("the file is a JSON array; write JSON lines, with one object on each (jq -c '.[]' does that)")
		}
		empty = false
		h, err := findHeader(string(bytes.TrimPrefix(line, byteOrderMark)), lines.Number(), columns)
		if err != nil {
			return nil, marks{}, err
		}
		if h.found == len(columns) {
			return newDelimited(lines, h), h.marks(), nil
		}
		if h.found > nearest.found {
			nearest = h
		}
	}
}

// byteOrderMark is left at the start of a line when files are joined.
var byteOrderMark = []byte("\ufeff")

func trim(line []byte) []byte { return bytes.TrimSpace(bytes.TrimPrefix(line, byteOrderMark)) }

// omission counts the rows left out for one cause.
type omission struct{ count, firstLine int }

func (o *omission) add(line int) {
	if o.count++; o.count == 1 {
		o.firstLine = line
	}
}

func (o omission) note(notes []string, cause string) []string {
	switch o.count {
	case 0:
		return notes
	case 1:
		return append(notes, fmt.Sprintf("line %d was left out: %s", o.firstLine, cause))
	}
	return append(notes, fmt.Sprintf("%d rows were left out, the first on line %d: %s", o.count, o.firstLine, cause))
}

// converter turns records into numbers.
type converter struct {
	columns []string
	marks   marks
	use     func([]float64) error
	values  []float64

	rows                      int
	incomplete, words, cutOff omission
	// lacking is the first column that a row had no value for.
	lacking string
}

func (c *converter) convert(row record) error {
	if row.cutOff {
		c.cutOff.add(row.line)
		return nil
	}
	var numbers, missing int
	var fault error
	for i, cell := range row.cells {
		var err error
		switch c.values[i], err = c.marks.parse(cell); {
		case errors.Is(err, errMissing):
			if missing++; c.lacking == "" {
				c.lacking = c.columns[i]
			}
			continue
		case !errors.Is(err, errWords):
			numbers++
		}
		if err != nil && fault == nil {
			fault = fmt.Errorf("line %d: %s is %.40q, %w", row.line, c.columns[i], cell, err)
		}
	}
	switch {
	case missing == len(row.cells):
	case numbers == 0:
		c.words.add(row.line)
	case fault != nil:
		return fault
	case missing > 0:
		c.incomplete.add(row.line)
	default:
		if err := c.use(c.values); err != nil {
			return fmt.Errorf("line %d: %w", row.line, err)
		}
		c.rows++
	}
	return nil
}

func (c *converter) summary() (Summary, error) {
	if c.rows == 0 {
		err := fmt.Errorf("no row has a number for each of %s", strings.Join(c.columns, ", "))
		if c.incomplete.count > 0 {
			err = fmt.Errorf("%w; %s is missing", err, c.lacking)
		}
		return Summary{}, err
	}
	notes := c.incomplete.note(nil, "a value is missing")
	notes = c.words.note(notes, "there is text in place of the numbers")
	return Summary{Rows: c.rows, Notes: c.cutOff.note(notes, "it seems to be cut off")}, nil
}
