package table_test

import (
	"errors"
	"io"
	"math"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/estune/estune/cmd/internal/table"
)

func read(r io.Reader) (values []float64, summary table.Summary, err error) {
	summary, err = table.Read(r, []string{"loss", "grad_norm"}, func(row []float64) error {
		values = append(values, row...)
		return nil
	})
	return values, summary, err
}

const (
	clean      = "step,loss,grad_norm\n1,1.250,1200.5\n2,-0.5,3e-05\n"
	cleanLines = `{"loss": 1.25, "grad_norm": 1200.5}` + "\n" + `{"grad_norm": 3e-05, "x": {"loss": [1]}, "loss": -0.5}` + "\n"
)

func TestFilesAsPeopleSaveThem(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(clean, ",", "\t"))
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct{ text, note string }{
		"clean":             {text: clean},
		"byte order mark":   {text: "\ufeffloss,grad_norm\n1.25,1200.5\n-0.5,3e-05\n"},
		"UTF-16 with tabs":  {text: utf16},
		"CRLF":              {text: strings.ReplaceAll(clean, "\n", "\r\n")},
		"CR":                {text: strings.ReplaceAll(clean, "\n", "\r")},
		"no final ending":   {text: strings.TrimSpace(clean)},
		"semicolons":        {text: strings.ReplaceAll(clean, ",", ";")},
		"decimal commas":    {text: "sep=;\nloss;grad_norm\n1,250;1.200,5\n−0,5;3,0E-05\n"},
		"quoted commas":     {text: "loss,grad_norm\n\"1,250\",\"1 200,5\"\n\"-0,5\",3e-05\n"},
		"grouped thousands": {text: "loss,grad_norm\n1.250,\"1,200.5\"\n-0.5,3e-05\n"},
		"aligned by spaces": {text: "loss   grad_norm\n  1.25  1200.5  \n  -0.5  3e-05\n"},
		"numpy header":      {text: "# loss,grad_norm\n1.25,1200.5\n# a comment\n-0.5,3e-05\n"},
		"numpy with spaces": {text: "# loss grad_norm\n1.25 1200.5\n-0.5 3e-05\n"},
		"other spelling":    {text: "\"Grad Norm\" , LOSS\n1200.5, 1.25\n3e-05, -0.5\n"},
		"title, blank rows": {text: "Run 7, \"loss\" by step\n\n,,\nstep,loss,grad_norm\n\n1,1.25,1200.5\n,,\n2,-0.5,3e-05,\n\n"},
		"text over lines":   {text: "note,loss,grad_norm\n\"a,\n1,2,3\",1.25,1200.5\nb,-0.5,3e-05\n"},
		"joined files":      {"loss,grad_norm\n1.25,1200.5\n\ufeffloss,grad_norm\n-0.5,3e-05\n", "line 3 was left out: there is text"},
		"totals":            {clean + "Total,0.75,1200.5\n", "line 4 was left out"},
		"missing values":    {clean + "3,0.1,\n4,NaN,1\n", "2 rows were left out, the first on line 4: a value is missing"},
		"cut between cells": {clean + "3,0.1", "line 4 was left out: it seems to be cut off"},
		"cut in exponent":   {clean + "3,0.1,2e-", "cut off"},
		"cut in quotes":     {clean + "3,0.1,\"2", "cut off"},
		"JSON lines":        {text: cleanLines},
		"JSON, untidy":      {text: "\ufeff\r\n{\"Loss\": \"1.25\", \"gradNorm\": 1200.5},\r\n\r\n{\"other\": 1}\r\n{\"loss\":-0.5,\"grad_norm\":3e-05}"},
		"JSON with NaN":     {cleanLines + `{"x": -Infinity, "loss": NaN, "grad_norm": 2}` + "\n", "line 3 was left out: a value is missing"},
		"JSON, cut off":     {cleanLines + `{"loss": 1, "grad_norm": 2`, "line 3 was left out: it seems to be cut off"},
	} {
		values, summary, err := read(strings.NewReader(c.text))
		notes := strings.Join(summary.Notes, "\n")
		if err != nil || !slices.Equal(values, []float64{1.25, 1200.5, -0.5, 3e-05}) || !strings.Contains(notes, c.note) || (notes == "") != (c.note == "") {
			t.Errorf("%s: got %v, notes %q, error %v", name, values, notes, err)
		}
	}
}

func TestANumberCutShortIsLeftOut(t *testing.T) {
	rows := "loss,grad_norm\n" + strings.Repeat("1,0.123456\n", 3)
	for last, want := range map[string]int{"1,0.12": 3, "1,0.123457": 4, "1,0.12\n": 4} {
		if _, summary, err := read(strings.NewReader(rows + last)); err != nil || summary.Rows != want {
			t.Errorf("last line %q: %d rows, error %v; want %d", last, summary.Rows, err, want)
		}
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                                    "empty",
		"loss,grad\n1,2\n":                    "line 1 has no column grad_norm",
		"1,2\n3,4\n":                          "no header",
		"loss,grad_norm\n":                    "no row has a number",
		"loss,grad_norm,Loss\n1,2,3\n":        "two columns are named loss",
		"loss;grad_norm\n1,234;5\n":           `line 2: loss is "1,234", and nothing shows whether`,
		"loss;grad_norm\n1.234;5\n":           "nothing shows whether",
		"loss;grad_norm\n0,5;1\n0.5;1\n":      "line 3: loss is \"0.5\", but other numbers use the other decimal mark",
		"loss,grad_norm\n0,5,1,5\n":           "separate the fields with semicolons",
		"loss,grad_norm\n1\n1,2\n":            "line 2 has 1 fields",
		"loss,grad_norm\n1,inf\n":             "not finite",
		"loss,grad_norm\n1,1e999\n":           "not finite",
		"loss,grad_norm\n1,5%\n":              "not a plain number",
		"loss,grad_norm\n1,1 2\n":             "not a plain number",
		"loss,grad_norm\n1,high\n":            `grad_norm is "high", which is not a number`,
		"loss,grad_norm\n1,\"2\n3,4\n5,6\n":   "line 2",
		"[\n" + cleanLines + "]":              "JSON array",
		"{\n\"loss\": 1\n}\n":                 "line 1 is not one valid JSON object",
		`{"loss":1,"grad_norm":2,}` + "\n":    "line 1 is not one valid JSON object",
		`{"loss":1,"LOSS":2,"grad_norm":2}`:   "two values for loss",
		"PK\x03\x04\x14":                      "save it as CSV",
		"l\x00o\x00s\x00s\x00,\x00g\x00r\x00": "not UTF-8",
	} {
		if _, _, err := read(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: error %v, want %q", text, err, want)
		}
	}
}

// endless repeats its text for ever.
type endless string

func (e endless) Read(p []byte) (int, error) { return copy(p, e), nil }

func TestEndlessInputIsRefusedAtTheLimits(t *testing.T) {
	for start, rest := range map[string]endless{"": "title\n", "\n": "\n", "loss": "ssssssss", "loss,grad_norm\n\"": "open quote\n"} {
		if _, _, err := read(io.MultiReader(strings.NewReader(start), rest)); err == nil {
			t.Errorf("%q and then %q was accepted", start, rest)
		}
	}
}

func TestTheCallersErrorGetsItsLine(t *testing.T) {
	refusal := errors.New("refused")
	_, err := table.Read(strings.NewReader("title\n"+clean), []string{"loss"}, func([]float64) error { return refusal })
	if !errors.Is(err, refusal) || !strings.HasPrefix(err.Error(), "line 3:") {
		t.Errorf("error %v", err)
	}
}

func FuzzRead(f *testing.F) {
	for _, seed := range []string{clean, cleanLines, "t\nloss;grad_norm\n1,250;\"1.200,5\"\n2;3e", "[ \n", "# loss grad_norm\n1 2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		values, summary, err := read(strings.NewReader(text))
		if err == nil && (summary.Rows == 0 || len(values) != 2*summary.Rows) {
			t.Errorf("%d values in %d rows", len(values), summary.Rows)
		}
		for _, x := range values {
			if math.IsNaN(x) || math.IsInf(x, 0) {
				t.Errorf("read %g", x)
			}
		}
	})
}
