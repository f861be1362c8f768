package table

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/estune/estune/pkg/runlog"
)

// delimited reads the rows under a header.
type delimited struct {
	header
	text   lineFeed
	reader *csv.Reader
	cells  []string
	last   precision
}

func newDelimited(lines *runlog.Lines, h header) *delimited {
	d := &delimited{header: h, text: lineFeed{lines: lines}, cells: make([]string, len(h.places))}
	d.reader, d.last.least = newCSV(&d.text, h.delimiter), math.MaxInt
	return d
}

func (d *delimited) next() (record, error) {
	for {
		d.text.rowBytes = 0
		fields, err := d.reader.Read()
		row := record{line: d.text.firstLine, cells: d.cells}
		var syntax *csv.ParseError
		switch {
		case errors.As(err, &syntax) && !d.text.ended && d.text.lastLine == row.line:
			return record{line: row.line, cutOff: true}, nil
		case errors.As(err, &syntax):
			return row, fmt.Errorf("line %d: %w", row.line, syntax.Err)
		case err != nil:
			return row, err
		case isSummary(fields[0]):
			for i := range d.cells {
				d.cells[i] = fields[0]
			}
			return row, nil
		}
		if err = d.pick(fields, &row); err != nil || row.cutOff || slices.ContainsFunc(d.cells, func(c string) bool { return c != "" }) {
			return row, err
		}
	}
}

// pick takes the wanted cells from a row's fields.
func (d *delimited) pick(fields []string, row *record) error {
	short, numeric := false, false
	for i, place := range d.places {
		if d.cells[i] = ""; place < len(fields) {
			d.cells[i] = strings.TrimSpace(fields[place])
		} else {
			short = true
		}
		numeric = numeric || startsAsNumber(d.cells[i])
	}
	if !numeric {
		return nil
	}
	final := slices.Index(d.places, len(fields)-1)
	if !d.text.ended {
		if row.cutOff = short || final >= 0 && (len(fields) < d.width || d.last.isCut(d.cells[final])); row.cutOff {
			return nil
		}
	} else if final >= 0 {
		d.last.add(d.cells[final])
	}
	extra := len(fields) > d.width && strings.TrimSpace(strings.Join(fields[d.width:], "")) != ""
	switch {
	case extra && d.delimiter == ',':
		return fmt.Errorf("line %d has %d fields and the header %d; if numbers have commas in them, quote them or separate the fields with semicolons",
			row.line, len(fields), d.width)
	case extra || short:
		return fmt.Errorf("line %d has %d fields and the header %d", row.line, len(fields), d.width)
	}
	return nil
}

// isSummary reports whether a row's first field marks it as a spreadsheet's summary of the others.
func isSummary(first string) bool {
	return !startsAsNumber(first) && slices.ContainsFunc([]string{"total", "totals", "grand_total", "sum", "mean", "average"},
		func(label string) bool { return sameName(first, label) })
}

// precision follows how many characters the numbers at the ends of rows have after the decimal mark.
type precision struct{ least, most, rows int }

func fractionLength(cell string) int {
	if mark := strings.LastIndexAny(cell, ".,"); mark >= 0 {
		return len(cell) - mark - 1
	}
	return 0
}

func (p *precision) add(cell string) {
	length := fractionLength(cell)
	p.least, p.most, p.rows = min(p.least, length), max(p.most, length), p.rows+1
}

// isCut judges the number at the end of a file that has no final line ending. It is cut if it stops in mid-air, or is
// clearly shorter than every number above it.
func (p *precision) isCut(cell string) bool {
	if cell == "" || strings.ContainsAny(cell[len(cell)-1:], "eE+-") {
		return true
	}
	length := fractionLength(cell)
	return p.rows >= 3 && p.least >= 3 && (length < p.least-2 || length < p.least && p.least == p.most)
}

// lineFeed hands a csv.Reader one line at a time, so the place of each row is known, and bounds a row that a stray
// quote has left open.
type lineFeed struct {
	lines               *runlog.Lines
	rest, buffer        []byte
	rowBytes            int
	firstLine, lastLine int
	ended               bool
}

func (f *lineFeed) Read(p []byte) (int, error) {
	for len(f.rest) == 0 {
		line, err := f.lines.Next()
		if err != nil {
			return 0, err
		}
		line = bytes.TrimRight(bytes.TrimPrefix(line, byteOrderMark), " ")
		if f.lastLine, f.ended = f.lines.Number(), f.lines.Ended(); f.rowBytes == 0 {
			if f.firstLine = f.lastLine; len(line) == 0 || line[0] == '#' && !bytes.HasPrefix(line, []byte("#N/A")) {
				continue
			}
		}
		if f.rowBytes += len(line) + 1; f.rowBytes > MaxRow+1 {
			return 0, fmt.Errorf("line %d opens a quote that is not closed within the limit of %d bytes", f.firstLine, MaxRow)
		}
		f.buffer = append(append(f.buffer[:0], line...), '\n')
		f.rest = f.buffer
	}
	n := copy(p, f.rest)
	f.rest = f.rest[n:]
	return n, nil
}
