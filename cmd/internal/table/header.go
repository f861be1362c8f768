package table

import (
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"
)

// header is a line's claim to name the columns.
type header struct {
	line      int
	delimiter rune
	width     int
	// places holds the index of each wanted column, or −1, and found counts those that are there.
	places []int
	found  int
}

// findHeader tries each delimiter on a line, and keeps the one that shows the most columns.
func findHeader(line string, number int, columns []string) (best header, err error) {
	line = strings.TrimPrefix(line, "# ") // NumPy writes its header as a comment.
	for _, delimiter := range ",;\t| " {
		snug := strings.ReplaceAll(line, `" `+string(delimiter), `"`+string(delimiter))
		reader := newCSV(strings.NewReader(snug), delimiter)
		reader.LazyQuotes = true
		names, _ := reader.Read() // A line that cannot be split has no names.
		h := header{line: number, delimiter: delimiter, width: len(names), places: make([]int, len(columns))}
		repeated := ""
		for i, column := range columns {
			isColumn := func(name string) bool { return sameName(name, column) }
			if h.places[i] = slices.IndexFunc(names, isColumn); h.places[i] < 0 {
				continue
			}
			if h.found++; slices.ContainsFunc(names[h.places[i]+1:], isColumn) {
				repeated = column
			}
		}
		if h.found == len(columns) && repeated != "" {
			return h, fmt.Errorf("line %d: two columns are named %s; rename or remove one", number, repeated)
		}
		if h.found > best.found {
			best = h
		}
		if best.found == len(columns) {
			break
		}
	}
	return best, nil
}

func newCSV(r io.Reader, delimiter rune) *csv.Reader {
	reader := csv.NewReader(r)
	reader.Comma, reader.FieldsPerRecord, reader.ReuseRecord = delimiter, -1, true
	reader.TrimLeadingSpace = delimiter != '\t'
	return reader
}

// sameName compares a file's name with a wanted one by their letters and digits alone.
func sameName(name, wanted string) bool {
	for _, r := range name {
		if !unicode.IsLetter(r) && !unicode.IsDigit(r) {
			continue
		}
		if wanted = strings.TrimPrefix(wanted, "_"); wanted == "" || unicode.ToLower(r) != rune(wanted[0]) {
			return false
		}
		wanted = wanted[1:]
	}
	return wanted == ""
}

// marks starts from what the delimiter suggests. Semicolons are used where the comma is the decimal mark, but not only.
func (h header) marks() marks {
	if h.delimiter == ';' {
		return marks{}
	}
	return marks{likely: '.'}
}

// explain says why the line that came nearest is no header.
func (h header) explain(columns []string) error {
	if h.found == 0 {
		return fmt.Errorf("no header in the first %d lines names the columns %s", MaxTitleLines, strings.Join(columns, ", "))
	}
	var missing []string
	for i, place := range h.places {
		if place < 0 {
			missing = append(missing, columns[i])
		}
	}
	return fmt.Errorf("the header on line %d has no column %s", h.line, strings.Join(missing, " or "))
}
