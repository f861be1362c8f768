package runlog_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"golang.org/x/text/encoding/unicode"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/runlog"
)

// fill gives every exported field a distinct value that is not zero, so that a field which the log drops shows.
func fill(t testing.TB, v reflect.Value, n *int) {
	*n++
	x := math.Pi * math.Pow(7, float64(*n-20))
	switch v.Interface().(type) {
	case chain.Value:
		v.Set(reflect.ValueOf(chain.Known(x)))
	case chain.Raw: // The chain clears it.
	case chain.Measure:
		v.Set(reflect.ValueOf(chain.MeasureProbe | chain.MeasureWeights))
	case map[string]es.Range:
		v.Set(reflect.ValueOf(map[string]es.Range{"baseline": {Best: x, Low: x / 2, High: 2 * x}}))
	case float64:
		v.SetFloat(x)
	case int, int64:
		v.SetInt(int64(*n))
	case bool:
		v.SetBool(true)
	case string:
		v.SetString(fmt.Sprintf("text \"%d\" \\ <η>\n", *n))
	default:
		if v.Kind() != reflect.Struct {
			t.Fatalf("the test cannot fill a %s", v.Type())
		}
		for i := range v.NumField() {
			if v.Type().Field(i).Tag.Get("json") != "-" {
				fill(t, v.Field(i), n)
			}
		}
	}
}

func filled[T any](t testing.TB) (v T) {
	fill(t, reflect.ValueOf(&v).Elem(), new(int))
	return v
}

func writeStep(logger *zerolog.Logger, in *chain.Input) {
	runlog.ObservationFields(runlog.StepFields(logger.Info().Str("event", runlog.StepEvent(in)), in), in).Send()
}

func fullStep(t testing.TB) *chain.Input {
	in := &chain.Input{
		Step: 6, Samples: 700,
		Observation: filled[chain.Observation](t), Noise: filled[chain.NoiseSample](t), Decision: filled[chain.Decision](t),
	}
	in.Signals.Put(chain.Reading{Signal: chain.NewNumber("L"), Number: chain.Known(1.0 / 3)})
	in.Signals.Put(chain.Reading{Signal: chain.NewNumber("loss"), Number: chain.Known(-5)})
	in.Signals.Put(chain.Reading{Signal: chain.NewLabel("regime"), Label: "baseline"})
	return in
}

func describeStep(in *chain.Input) string {
	text := fmt.Sprintf("%d %d %+v %+v %+v", in.Step, in.Samples, in.Observation, in.Noise, in.Decision)
	for r := range in.Signals.All() {
		text += fmt.Sprintf(" %s=%v%s", r.Signal.Name(), r.Number, r.Label)
	}
	return text
}

func readAll(text string) (records []string, err error) {
	for record, err := range runlog.NewReader(strings.NewReader(text)).All() {
		if err != nil {
			return records, err
		}
		described := fmt.Sprint(record.Event, record.Start, record.Eval, record.Measurement, record.End, record.Notice)
		if record.Step != nil {
			described = describeStep(&record.Step.Input)
		}
		records = append(records, described)
	}
	return records, nil
}

func TestEveryFieldOfAStepSurvives(t *testing.T) {
	zerolog.FloatingPointPrecision = 2
	defer func() { zerolog.FloatingPointPrecision = -1 }()
	var log bytes.Buffer
	logger := zerolog.New(&log).With().Timestamp().Logger()
	skipped, made := fullStep(t), fullStep(t)
	made.Decision.Skip, made.Observation.NonFinite = false, false
	bare := &chain.Input{Step: 7, Observation: chain.Observation{BatchSize: 3}}
	var want []string
	for _, in := range []*chain.Input{skipped, made, bare, made} {
		writeStep(&logger, in)
		want = append(want, describeStep(in))
	}
	if got, err := readAll(log.String()); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("error %v; read\n%s\nwant\n%s", err, strings.Join(got, "\n"), strings.Join(want, "\n"))
	}

	var viaJSON struct{ Observation chain.Observation }
	if err := json.NewDecoder(&log).Decode(&viaJSON); err != nil || !reflect.DeepEqual(viaJSON.Observation, skipped.Observation) {
		t.Errorf("encoding/json read %+v, %v", viaJSON.Observation, err)
	}
}

func cleanLog(t testing.TB) string {
	var log bytes.Buffer
	logger := zerolog.New(&log)
	start := runlog.Start{Name: "a \"run\"", Settings: map[string]any{"lr": 0.5}, Chain: json.RawMessage(`{"mode":["auto"]}`)}
	err := start.Log(&logger)
	writeStep(&logger, fullStep(t))
	logger.Info().Str("event", "regime_change").Int("step", 7).Msg("it changed")
	err = errors.Join(err, filled[runlog.Eval](t).Log(&logger), filled[runlog.Measurement](t).Log(&logger), filled[runlog.End](t).Log(&logger))
	if err != nil {
		t.Fatal(err)
	}
	return log.String()
}

func TestCommandEventsSurvive(t *testing.T) {
	var got []any
	for record, err := range runlog.NewReader(strings.NewReader(cleanLog(t))).All() {
		if err != nil {
			t.Fatal(err)
		}
		for _, event := range []any{record.Start, record.Notice, record.Eval, record.Measurement, record.End} {
			if v := reflect.ValueOf(event); !v.IsNil() {
				got = append(got, v.Elem().Interface())
			}
		}
	}
	want := []any{
		runlog.Start{Name: "a \"run\"", Settings: map[string]any{"lr": 0.5}, Chain: json.RawMessage(`{"mode":["auto"]}`)},
		runlog.Notice{Step: 7, Message: "it changed"}, filled[runlog.Eval](t), filled[runlog.Measurement](t), filled[runlog.End](t),
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v\nwant %+v", got, want)
	}
}

func TestLogsAsPeopleSaveThem(t *testing.T) {
	clean := cleanLog(t)
	want, _ := readAll(clean)
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	foreign := `Epoch 1/3
{"level":"info","message":"hello"}
{"event":"start","format":"png"}
{"event":"step","step":"download"}
{"event":"eval","step":3,"bleu":0.3}
{"event":7}
{"event":"step","loss":NaN}
{'event': 'a Python dict'}
[1, 2]
{"event":"login"} took 3 ms
`
	for name, text := range map[string]string{
		"BOM":                "\ufeff" + clean,
		"UTF-16":             utf16,
		"CRLF":               strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                 strings.ReplaceAll(clean, "\n", "\r"),
		"blank lines":        strings.ReplaceAll(clean, "\n", "\n\n \t\n"),
		"spaces":             strings.NewReplacer(`":`, `" : `, `,"`, ` , "`).Replace(clean[strings.Index(clean, "\n")+1:]),
		"a prefix":           strings.ReplaceAll(clean, `{"level"`, `2027-01-02T08:00:00Z {"level"`),
		"counts as floats":   regexp.MustCompile(`"(step|samples|format)":\d+`).ReplaceAllString(clean, "$0.0"),
		"foreign lines":      strings.ReplaceAll(clean, "\n", "\n"+foreign),
		"trailing commas":    strings.ReplaceAll(clean, "}\n", "},\n"),
		"a comma in a brace": strings.ReplaceAll(clean, "}\n", ", }\n"),
		"a last comma":       strings.TrimSuffix(clean, "\n") + ",\n",
		"a field with NaN":   strings.ReplaceAll(clean, `{"level"`, `{"error":NaN,"level"`),
		"no last line break": strings.TrimSuffix(clean, "\n"),
	} {
		want := want
		if name == "spaces" {
			want = want[1:] // The start event keeps its chain as it is written.
		}
		if got, err := readAll(text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: read %q, %v", name, got, err)
		}
	}
}

func TestCutOffAtEveryByte(t *testing.T) {
	clean := cleanLog(t)
	all, _ := readAll(clean)
	for cut := range len(clean) {
		whole := strings.Count(clean[:cut+1], "\n")
		for _, ending := range []string{"", "\r\n"} {
			if got, err := readAll(clean[:cut] + ending); err != nil || fmt.Sprint(got) != fmt.Sprint(all[:whole]) {
				t.Fatalf("cut after %q: %d records, want %d; %v", clean[:cut], len(got), whole, err)
			}
		}
	}
}

func TestRefusals(t *testing.T) {
	const step = `{"event":"step","step":1,"loss":1,"step_size":0.1,"batch_size":2`
	var many strings.Builder
	for i := range 1025 {
		fmt.Fprintf(&many, `,"s%d":null`, i)
	}
	for _, c := range [][2]string{
		{`{"event":"start","format":2}`, "has format 2"},
		{`{"event":"step","format":3,"step":{}}`, "has format 3"},
		{step + "\n" + step + "}", "line 1 is damaged"},
		{"\n" + step + step + "}\n" + step + "}", "line 2 is damaged"},
		{step + `,"samples":-1}`, `"samples"`},
		{step + `,"observation":{"loss":null}}`, `"observation"`},
		{step + `,"L":1e999}`, `"L"`},
		{`{"event":"step","step":0,"loss":1,"step_size":0.1,"batch_size":2}`, "at least 1"},
		{step + many.String() + "}", "more than 1024"},
		{strings.Repeat("[", runlog.MaxLine+1), "line 1 is too long"},
	} {
		if _, err := readAll(c[0]); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.80s: error %v, want %q", c[0], err, c[1])
		}
	}
}

func TestLinesGoOnAfterALongOne(t *testing.T) {
	long := strings.Repeat("x", 9000)
	lines := runlog.NewLines(strings.NewReader(long+"\r\n"+long+long+long+"\r\n\nlast"), len(long))
	for i, want := range []string{long, "too long", "", "last", "EOF"} {
		line, err := lines.Next()
		if (err == nil && string(line) != want) || (err != nil && (want == "" || !strings.Contains(err.Error(), want))) {
			t.Errorf("line %d is %.20q, %v; want %.20q", i+1, line, err, want)
		}
	}
}

func TestLinesDoNotWaitForMore(t *testing.T) {
	r, w := io.Pipe()
	defer r.Close()
	lines := runlog.NewLines(r, 100)
	for _, sent := range []string{"one\r", "\ntwo\r\n", "three\n"} {
		go io.WriteString(w, sent) //nolint:errcheck // A failed write shows as a failed read.
		if line, err := lines.Next(); err != nil || string(line) != strings.TrimSpace(sent) {
			t.Fatalf("read %q, %v", line, err)
		}
	}
}

func FuzzReader(f *testing.F) {
	for line := range strings.Lines(cleanLog(f)) {
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for record, err := range runlog.NewReader(strings.NewReader(text)).All() {
			if err != nil || record.Step == nil {
				continue
			}
			// The reader may take more than JSON, but must not read JSON differently.
			var fields map[string]any
			if json.Unmarshal([]byte(text), &fields) == nil && fields["step_size"] != record.Step.Decision.StepSize {
				t.Errorf("step_size is %v, and %v to encoding/json", record.Step.Decision.StepSize, fields["step_size"])
			}
		}
	})
}

func TestAFirstStepStandsInForAMissingStart(t *testing.T) {
	const step = `{"event":"step","chain":{"mode":"guard"},"step":1,"loss":1,"step_size":0.1,"batch_size":2}` + "\n"
	var got []string
	for record, err := range runlog.NewReader(strings.NewReader(`{"event":"start","format":1,"chain":{}}` + "\n" + step + step)).All() {
		if got = append(got, record.Event); err != nil {
			t.Fatal(err)
		} else if record.Start != nil {
			got = append(got, string(record.Start.Chain))
		}
	}
	if want := `[start {} step start {"mode":"guard"} step]`; fmt.Sprint(got) != want {
		t.Errorf("read %v, want %s", got, want)
	}
}

// The file holds lines of a real run. Every later release must read it.
func TestALogOfFormat1(t *testing.T) {
	log, err := os.ReadFile("testdata/format1.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	var events []string
	for record, err := range runlog.NewReader(bytes.NewReader(log)).All() {
		if events = append(events, record.Event); err != nil {
			t.Fatal(err)
		}
		if record.Step == nil {
			continue
		}
		var want struct {
			Observation chain.Observation
			StepSize    float64     `json:"step_size"`
			StepCap     chain.Value `json:"step_cap"`
		}
		if err := json.Unmarshal(bytes.Split(log, []byte("\n"))[record.Line-1], &want); err != nil {
			t.Fatal(err)
		}
		s := record.Step
		if !s.Decision.AsksForBatch() {
			t.Errorf("line %d has a batch_reason, and asks for no batch", record.Line)
		}
		if !reflect.DeepEqual(s.Observation, want.Observation) || s.Decision.StepSize != want.StepSize || s.Signals.Number(chain.NewNumber("step_cap")) != want.StepCap {
			t.Errorf("line %d: read %s", record.Line, describeStep(&s.Input))
		}
	}
	if want := "[start step step step batch_change eval end]"; fmt.Sprint(events) != want {
		t.Errorf("read %v, want %s", events, want)
	}
}

func TestASignalMayHaveTheNameOfAnyField(t *testing.T) {
	var log bytes.Buffer
	logger, in := zerolog.New(&log).With().Timestamp().Caller().Logger(), fullStep(t)
	in.Decision.Skip, in.Observation.NonFinite, in.Signals = false, false, chain.Board{}
	writeStep(&logger, in)
	runlog.Members(bytes.Clone(log.Bytes()), func(key, _ []byte) {
		in.Signals.Put(chain.Reading{Signal: chain.NewNumber(string(key)), Number: chain.Known(-1)})
	})
	log.Reset()
	writeStep(&logger, in)
	if got, err := readAll(log.String()); err != nil || len(got) != 1 || got[0] != describeStep(in) || !strings.Contains(got[0], " keep=") {
		t.Errorf("read %q, %v from %s", got, err, &log)
	}

	const old = `{"event":"step","step":1,"loss":1,"step_size":0.1,"batch_size":2,"keep":0.5,"go_back":"no","batch_rule":3}`
	if got, err := readAll(old); err != nil || !strings.HasSuffix(got[0], "keep={0.5 true} go_back={0 false}no batch_rule={3 true}") {
		t.Errorf("a log from before these fields reads as %q, %v", got, err)
	}
}
