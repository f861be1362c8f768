package table

import (
	"errors"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	errMissing   = errors.New("which is missing")
	errWords     = errors.New("which is not a number")
	errMalformed = errors.New("which is not a plain number")
	errInfinite  = errors.New("which is not finite")
	errAmbiguous = errors.New("and nothing shows whether that mark is decimal or groups thousands; write the numbers with a decimal point and commas between fields")
	errMixed     = errors.New("but other numbers use the other decimal mark; use one throughout")
)

var missingWords = []string{"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "—", "–"}

// marks learns a file's decimal mark, '.' or ',', from the numbers that can be read in only one way.
type marks struct {
	decimal byte
	// likely is the mark that is taken as decimal until a number shows otherwise, or 0.
	likely byte
}

// study learns from a row, and returns a copy of it to keep.
func (m *marks) study(row record) record {
	for _, cell := range row.cells {
		if m.decimal == 0 && startsAsNumber(cell) {
			m.decimal = decimalMark(plain.Replace(cell))
		}
	}
	row.cells = slices.Clone(row.cells)
	return row
}

// plain removes the spaces and apostrophes that group digits, and typographic signs.
var plain = strings.NewReplacer("\u00a0", "", "\u202f", "", "\u2009", "", "'", "", "’", "", "−", "-", " ", "")

// grouped matches a number whose first mark can only be, or might be, a separator of thousands.
var grouped = regexp.MustCompile(`^[-+]?[1-9]\d{0,2}(?:(?:,\d{2,3})*,\d{3}(?:\.\d*)?|(?:\.\d{3})+(?:,\d*)?)$`)

// spaced matches the start of a number in which spaces do group digits.
var spaced = regexp.MustCompile(`^(?:[-+−] ?)?\d{1,3}(?: \d{3})*(?:[.,]\S*)?$`)

func other(mark byte) byte { return '.' + ',' - mark }

// decimalMark is the mark that text shows to be decimal, or 0.
func decimalMark(text string) byte {
	first, last := strings.IndexAny(text, ".,"), strings.LastIndexAny(text, ".,")
	switch {
	case first < 0:
		return 0
	case text[first] != text[last] || !grouped.MatchString(text):
		return text[last]
	case first != last:
		return other(text[last])
	}
	return 0
}

func startsAsNumber(cell string) bool {
	cell = strings.TrimLeft(cell, "+-−.,' ")
	return cell != "" && cell[0] >= '0' && cell[0] <= '9'
}

func (m *marks) parse(cell string) (float64, error) {
	if m.decimal == '.' {
		if x, err := strconv.ParseFloat(cell, 64); err == nil && math.Abs(x) <= math.MaxFloat64 {
			return x, nil
		}
	}
	if !startsAsNumber(cell) {
		word := strings.ToLower(cell)
		if slices.Contains(missingWords, word) {
			return 0, errMissing
		}
		if word = strings.TrimLeft(word, "+-"); word == "inf" || word == "infinity" {
			return 0, errInfinite
		}
		return 0, errWords
	}
	if strings.Contains(cell, " ") && !spaced.MatchString(cell) {
		return 0, errMalformed
	}
	text, err := m.withPoint(plain.Replace(cell))
	if err != nil {
		return 0, err
	}
	x, err := strconv.ParseFloat(text, 64)
	if errors.Is(err, strconv.ErrRange) {
		return 0, errInfinite
	} else if err != nil {
		return 0, errMalformed
	}
	return x, nil
}

// withPoint rewrites a number with a decimal point and no grouping.
func (m *marks) withPoint(text string) (string, error) {
	if m.decimal == 0 {
		m.decimal = decimalMark(text)
	}
	decimal := m.decimal
	if decimal == 0 {
		if at := strings.IndexAny(text, ".,"); at >= 0 && text[at] != m.likely {
			return "", errAmbiguous
		}
		return text, nil
	}
	if strings.IndexByte(text, other(decimal)) >= 0 {
		if decimalMark(text) == other(decimal) {
			return "", errMixed
		}
		if !grouped.MatchString(text) {
			return "", errMalformed
		}
		text = strings.ReplaceAll(text, string(other(decimal)), "")
	}
	return strings.Replace(text, ",", ".", 1), nil
}
