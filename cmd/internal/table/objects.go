package table

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/estune/estune/pkg/runlog"
)

// objects reads JSON lines.
type objects struct {
	lines   *runlog.Lines
	columns []string
	// first is the line that open has read already.
	first []byte
	cells []string
}

func newObjects(lines *runlog.Lines, first []byte, columns []string) *objects {
	return &objects{lines: lines, columns: columns, first: first, cells: make([]string, len(columns))}
}

// line returns the next line that is neither blank nor a comment.
func (o *objects) line() (line []byte, err error) {
	line, o.first = o.first, nil
	for err == nil && (len(line) == 0 || line[0] == '#' || bytes.HasPrefix(line, []byte("//"))) {
		line, err = o.lines.Next()
		line = trim(line)
	}
	return line, err
}

func (o *objects) next() (record, error) {
	line, err := o.line()
	if err != nil {
		return record{}, err
	}
	row := record{line: o.lines.Number(), cells: o.cells}
	clear(o.cells)
	visit := func(key, value []byte) {
		for i, column := range o.columns {
			if !sameName(string(key), column) {
				continue
			}
			text := string(bytes.TrimSpace(bytes.Trim(value, `"`)))
			if o.cells[i] != "" && o.cells[i] != text {
				err = fmt.Errorf("line %d has two values for %s", row.line, column)
			}
			o.cells[i] = text
		}
	}
	if object := bytes.TrimSuffix(line, []byte(",")); runlog.Members(object, visit) || runlog.Members(runlog.QuoteNonFinite(object), visit) {
		return row, err
	}
	closed := bytes.HasSuffix(line, []byte("}")) && o.lines.Ended()
	if _, err = o.line(); errors.Is(err, io.EOF) && !closed {
		return record{line: row.line, cutOff: true}, nil
	}
	return row, fmt.Errorf("line %d is not one valid JSON object, as each line of JSON lines must be", row.line)
}
