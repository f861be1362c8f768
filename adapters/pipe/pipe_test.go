package pipe_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/pipe"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

const (
	gradsLine = `{"loss": 0.71, "sample_grads": [[0.1, -0.2], [0.3, 0.0]]}`
	normsLine = `{"loss": 0.71, "batch_size": 2, "grad_norm_sq": 0.05, "sample_grad_norm_sq": 0.07}`
	saveLine  = `{"command": "save"}`
)

// witness keeps the observations that reach the chain.
type witness struct{ seen []chain.Observation }

func (*witness) Spec() chain.Spec { return chain.Spec{Name: "witness", Role: chain.Sink} }

func (w *witness) Step(in *chain.Input, _ *chain.Output) error {
	w.seen = append(w.seen, in.Observation)
	return nil
}

func newServer(t testing.TB, options pipe.Options, extra ...chain.Plugin) *pipe.Server {
	t.Helper()
	c, err := recipe.New(recipe.Options{Extra: extra})
	if err != nil {
		t.Fatal(err)
	}
	return pipe.NewServer(c, options)
}

func TestALoopThatCanGoBackIsToldToKeepAndToGoBack(t *testing.T) {
	lines := slices.Repeat([]string{`{"loss": 1, "batch_size": 2, "grad_norm_sq": 1, "can_go_back": true}`}, 5)
	lines = append(lines, slices.Repeat([]string{`{"loss": NaN, "batch_size": 2, "non_finite": true, "kept_loss": 1, "can_go_back": true}`}, 7)...)
	replies := talk(t, newServer(t, pipe.Options{Steps: 100, Terse: true}), lines...)
	for i, parts := range map[int][]string{0: {`"keep":true`}, 8: {`"kept_loss"`}, 11: {`"go_back":true`, `"skip":true`, `"warning":true`}} {
		for _, part := range parts {
			if !strings.Contains(replies[i], part) {
				t.Errorf("reply %d is %s, with no %s", i, replies[i], part)
			}
		}
	}
}

func talk(t testing.TB, s *pipe.Server, lines ...string) []string {
	t.Helper()
	var out bytes.Buffer
	if err := s.Serve(strings.NewReader(strings.Join(lines, "\n")), &out); err != nil {
		t.Fatal(err)
	}
	return slices.Collect(strings.Lines(out.String()))
}

func fields(t testing.TB, reply string) (decoded map[string]any) {
	t.Helper()
	if err := json.Unmarshal([]byte(reply), &decoded); err != nil {
		t.Fatalf("the reply %q: %v", reply, err)
	}
	return decoded
}

func someSteps(from, to int) (lines []string) {
	for k := from; k < to; k++ {
		x := 1 / float64(k+1)
		lines = append(lines, fmt.Sprintf(`{"loss":%g,"batch_size":%d,"grad_norm_sq":%g,"sample_grad_norm_sq":%g,"distance_sq":%d,`+
			`"probe":{"curvature":%g,"step_norm_sq":1}}`, x, 8+k%2, x, 5*x, k, 1+x))
	}
	return lines
}

func TestGradientsAndTheirNormsAreTheSameStep(t *testing.T) {
	var w witness
	replies := talk(t, newServer(t, pipe.Options{Steps: 50}, &w), gradsLine, normsLine)
	for _, o := range w.seen {
		if o.Loss != 0.71 || o.BatchSize != 2 || o.Parts != 2 || o.Budget != 100 ||
			math.Abs(o.GradNormSq-0.05) > 1e-15 || math.Abs(o.PartNormSq.Or(0)-0.07) > 1e-15 {
			t.Errorf("the chain saw %+v", o)
		}
	}
	if len(w.seen) != 2 || fields(t, replies[1])["step"] != 2.0 || fields(t, replies[1])["step_size"].(float64) <= 0 {
		t.Errorf("the replies are %v", replies)
	}
}

func TestEveryFieldOfAnObservationArrives(t *testing.T) {
	want := chain.Observation{
		Loss: 1, BatchSize: 8, GradNormSq: 2, MetricGradNormSq: chain.Known(3), Parts: 2, PartNormSq: chain.Known(4),
		GradVariance: chain.Known(0.5), Population: 100, DistanceSq: chain.Known(0), WeightNormSq: chain.Known(6),
		Probe:       chain.Probe{Curvature: -7, StepNormSq: 8, Cross: chain.Known(9), DifferenceSq: chain.Known(10)},
		Optimizer:   chain.Optimizer{Momentum: 0.9, Dampening: 0.8, Nesterov: true, Preconditioned: true},
		OwnStepSize: chain.Known(0.1), Budget: 800, FixedBatch: true, RefusedBatch: 16,
	}
	line, _ := json.Marshal(want)
	var w witness
	talk(t, newServer(t, pipe.Options{Steps: 5, StepSize: chain.Known(1)}, &w), string(line))
	if len(w.seen) != 1 || !reflect.DeepEqual(w.seen[0], want) {
		t.Errorf("the chain saw %+v, want %+v", w.seen, want)
	}
}

var unusable = map[string]string{
	`hello`:                               "not a JSON object",
	`[1]`:                                 "not a JSON object",
	`{"loss": 1`:                          "not valid JSON",
	`{"loss": 1, "loss": 2}`:              "duplicate",
	`{"loss": 1} {"loss": 2}`:             "not valid JSON",
	`{}`:                                  "loss is missing",
	`{"loss": null}`:                      "loss is missing",
	`{"loss": "0.5"}`:                     "loss must be a number",
	`{"loss": [1]}`:                       "loss must be a number",
	`{"loss": 1}`:                         "needs sample_grads",
	`{"loss": 1, "grad_norm_sq": 1}`:      "batch_size is missing",
	`{"loss": 1, "probe": {"cros": 1}}`:   `unknown field "probe.cros"`,
	`{"loss": 1, "parts": 1.5}`:           "parts must be a whole number",
	`{"loss": 1, "fixed_batch": 1}`:       "fixed_batch must be true or false",
	`{"loss": 1, "sample_grads": []}`:     "empty",
	`{"loss": 1, "sample_grads": [1, 2]}`: "sample_grads.0 must be a list",
	`{"command": "fly"}`:                  "unknown command",
	`{"command": "save", "loss": 1}`:      "not both",
	`{"command": "restore"}`:              "state is missing",

	`{"loss": 1, "sample_grads": [[1], [null]]}`:                                            "sample_grads.1.0 must be a number",
	`{"loss": 1, "sample_grads": [[1, 2], [3]]}`:                                            "gradient 2 of sample_grads has 1 values",
	`{"loss": 1, "batch_size": 3, "sample_grads": [[1], [2]]}`:                              "sample_grads has 2 gradients",
	`{"loss": 1, "sample_grads": [[1]], "optimizer": {"preconditioned": true}}`:             "metric",
	`{"loss": 1, "batch_size": 2.5, "grad_norm_sq": 1}`:                                     "whole number",
	`{"loss": 1, "batch_size": NaN, "grad_norm_sq": 1}`:                                     "whole number",
	`{"loss": 1, "batch_size": 0, "grad_norm_sq": 1}`:                                       "batch_size is 0",
	`{"loss": 1, "batch_size": 2, "grad_norm_sq": -1, "notes": [{"name": "a"}]}`:            "negative",
	`{"loss": 1, "batch_size": 2, "grad_norm_sq": 1, "notes": [{"name": "step"}]}`:          "cannot have the name",
	`{"loss": 1, "batch_size": 2, "grad_norm_sq": 1, "optimizer": {"momentum": 1}}`:         "momentum",
	`{"command": "restore", "state": "{\"format\": 1, \"chain\": {\"form"}`:                 "cut off",
	`{"command": "restore", "state": "{\"format\": 2}"}`:                                    "format 2",
	`{"loss": 1, "sample_grads": ` + strings.Repeat("[", 100_000):                           "must be a number",
	`{"loss": 1, "batch_size": 2, "grad_norm_sq": 1, "sample_grad_norm_sq": 1, "parts": 2}`: "cannot be given with",
}

func TestUnusableLinesChangeNothing(t *testing.T) {
	want := talk(t, newServer(t, pipe.Options{}), normsLine, normsLine, saveLine)
	for line, cause := range unusable {
		got := talk(t, newServer(t, pipe.Options{}), normsLine, line, normsLine, saveLine)
		if message, _ := fields(t, got[1])["error"].(string); !strings.Contains(message, cause) {
			t.Errorf("%.80s is answered %s, want an error with %q", line, got[1], cause)
		}
		if !slices.Equal(slices.Delete(got, 1, 2), want) {
			t.Errorf("%.80s changed the state", line)
		}
	}
}

func TestOverlongLineIsRefused(t *testing.T) {
	got := talk(t, newServer(t, pipe.Options{}), strings.Repeat("1", (64<<20)+1), normsLine)
	if len(got) != 2 || !strings.Contains(got[0], "too long") || fields(t, got[1])["step"] != 1.0 {
		t.Errorf("the replies are %v", got)
	}
}

func TestNonFiniteStepsAreSkipped(t *testing.T) {
	lines := []string{`{"non_finite": true, "batch_size": 2}`, `{"loss": 1, "sample_grads": [[1], [-Infinity]]}`}
	for _, word := range []string{`NaN`, `nan`, `-nan`, `Infinity`, `inf`, `+Inf`, `"NaN"`, `"Infinity"`, `1e999`} {
		lines = append(lines, `{"loss": 1, "batch_size": 2, "grad_norm_sq": `+word+`, "notes": [{"name": "a", "message": "NaN"}]}`)
	}
	for _, line := range lines {
		got := talk(t, newServer(t, pipe.Options{}), line)[0]
		if reply := fields(t, got); reply["skip"] != true || reply["step_size"] != 0.0 || reply["events"] == nil {
			t.Errorf("%s is answered %s", line, got)
		}
		if strings.Contains(line, "notes") && !strings.Contains(got, `"message":"NaN"`) {
			t.Errorf("the note's text changed: %s", got)
		}
	}
}

func TestLinesAsPeopleSaveThem(t *testing.T) {
	want := talk(t, newServer(t, pipe.Options{}), gradsLine, normsLine)
	got := talk(t, newServer(t, pipe.Options{}), "\ufeff"+gradsLine+"\r", " \r", strings.Replace(normsLine, `"batch_size": 2`, `"Batch_Size": 2.0`, 1)+"\r", "")
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRestoredRunEqualsTheUnbrokenOne(t *testing.T) {
	options := pipe.Options{Steps: 60}
	want := talk(t, newServer(t, options), someSteps(0, 60)...)[25:]
	state := fields(t, talk(t, newServer(t, options), append(someSteps(0, 25), saveLine)...)[25])["state"]
	restore, _ := json.Marshal(map[string]any{"command": "restore", "state": state})
	got := talk(t, newServer(t, options), append([]string{string(restore)}, someSteps(25, 60)...)...)
	if fields(t, got[0])["step"] != 25.0 || !slices.Equal(got[1:], want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTerseRepliesHoldTheSameDecisions(t *testing.T) {
	lines := append(someSteps(0, 30), `{"non_finite": true, "batch_size": 8}`)
	full := talk(t, newServer(t, pipe.Options{}), lines...)
	for k, reply := range talk(t, newServer(t, pipe.Options{Terse: true}), lines...) {
		terse, want := fields(t, reply), fields(t, full[k])
		if _, ok := terse["measure"]; !ok {
			terse["measure"] = []any{}
		}
		for _, key := range []string{"step_size", "measure", "skip", "events"} {
			if !reflect.DeepEqual(terse[key], want[key]) {
				t.Errorf("step %d: %s is %v, want %v", k, key, terse[key], want[key])
			}
		}
	}
}

func TestEachReplyComesBeforeTheNextLine(t *testing.T) {
	input, lines := io.Pipe()
	replies, output := io.Pipe()
	server, done := newServer(t, pipe.Options{}), make(chan error)
	go func() { done <- server.Serve(input, output) }()
	reader := bufio.NewReader(replies)
	for step := 1.0; step <= 3; step++ {
		fmt.Fprintln(lines, normsLine)
		if reply, _ := reader.ReadString('\n'); fields(t, reply)["step"] != step {
			t.Fatalf("the reply is %s", reply)
		}
	}
	lines.Close()
	if err := <-done; err != nil {
		t.Fatal(err)
	}
}

func FuzzLine(f *testing.F) {
	for line := range unusable {
		f.Add(line[:min(len(line), 200)])
	}
	f.Add(gradsLine)
	f.Add(someSteps(3, 4)[0])
	f.Fuzz(func(t *testing.T, line string) {
		if strings.TrimSpace(line) == "" || strings.ContainsAny(line, "\r\n") {
			t.Skip()
		}
		got := talk(t, newServer(t, pipe.Options{Steps: 10}), normsLine, saveLine, line, saveLine)
		if len(got) != 4 {
			t.Fatalf("four lines got the replies %v", got)
		}
		reply := fields(t, got[2])
		if step, _ := reply["step_size"].(float64); step < 0 || reply["error"] != nil && got[1] != got[3] {
			t.Errorf("the reply is %s, and the state went from %s to %s", got[2], got[1], got[3])
		}
	})
}

func TestRepliesHaveTheChainsPlanOnlyOnRequest(t *testing.T) {
	lines := append(slices.Repeat([]string{strings.Replace(normsLine, "{", `{"late": true, `, 1)}, 300), `{"command": "status"}`)
	if all := strings.Join(talk(t, newServer(t, pipe.Options{Steps: 1000}), lines...), ""); strings.Contains(all, `"plan"`) {
		t.Error("a reply has a plan that was not asked for")
	}
	var plan *chain.Plan
	planned := 0
	for i, line := range talk(t, newServer(t, pipe.Options{Steps: 1000, Terse: true, Ahead: true}), lines...) {
		var reply struct {
			StepSize float64 `json:"step_size"`
			Plan     *chain.Plan
		}
		if err := json.Unmarshal([]byte(line), &reply); err != nil {
			t.Fatal(err)
		}
		switch {
		case i == 300 && !reflect.DeepEqual(reply.Plan, plan):
			t.Errorf("the status has the plan %+v, and the last step had %+v", reply.Plan, plan)
		case i < 300 && plan != nil:
			if planned++; plan.Skips(0.71, 0.05) || !plan.Skips(0.71, 1e3) || reply.StepSize != plan.Rate(0.05, 0) {
				t.Errorf("under the plan %+v, reply %d is %s", plan, i, line)
			}
		}
		plan = reply.Plan
	}
	if planned < 150 {
		t.Errorf("only %d of 300 steps had a plan", planned)
	}
}
