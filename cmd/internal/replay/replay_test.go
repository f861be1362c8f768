package replay_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/replay"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/conformance"
	"github.com/estune/estune/pkg/remote"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/schedule"
)

func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "serve") {
		remote.Serve(func(h halver) (halver, error) { return h, nil })
		return
	}
	os.Exit(m.Run())
}

// halver is a limit that halves the step size over a range of steps, and may stop the run at its end.
type halver struct {
	From int64 `json:"from"`
	To   int64 `json:"to"`
	Stop bool  `json:"stop"`
}

func (halver) Spec() chain.Spec { return chain.Spec{Name: "halver", Role: chain.Limit} }

func (h halver) Step(in *chain.Input, out *chain.Output) error {
	if step := in.Step + 1; step >= h.From && step <= h.To {
		out.StepSize, out.Reason, out.Stop = chain.Known(in.Decision.StepSize/2), "enough", h.Stop && step == h.To
	}
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// train logs a simulated run, in which the 8th and 31st batches overflow and the 101st is a spike.
func train(log io.Writer, o recipe.Options, steps int) {
	o.Logger = new(zerolog.New(log))
	c := must(recipe.New(o))
	defer c.Close()
	simulation := conformance.Simulation{Budget: 8 * int64(steps), Optimizer: chain.Optimizer{Momentum: 0.5}}
	simulation.Distort = func(step int, o *chain.Observation) {
		switch step {
		case 7, 30:
			o.Loss = math.NaN()
		case 50:
			c.Note("remark", "from the loop")
		case 100:
			o.GradNormSq *= 1e12
		}
		o.FixedBatch = steps > 10_000
	}
	for range steps {
		must(simulation.Step(c))
	}
	if err := (runlog.Eval{Step: c.Steps(), TrainLoss: chain.Known(0.5)}).Log(o.Logger); err != nil {
		panic(err)
	}
}

func logOf(o recipe.Options) string {
	var log strings.Builder
	train(&log, o, 300)
	return log.String()
}

func configFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "estune.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func halverConfig(t *testing.T, settings string) string {
	return configFile(t, fmt.Sprintf("external: {halver: {command: [%q, serve]}}\nsettings: {halver: {%s}}", must(os.Executable()), settings))
}

func printed(s *replay.Summary) string {
	var text strings.Builder
	if err := s.Print(&text); err != nil {
		panic(err)
	}
	return text.String()
}

func TestSameChainReproducesTheRun(t *testing.T) {
	for _, mode := range recipe.Modes() {
		o := recipe.Options{Mode: mode}
		o.Settings.StepSize.Schedule = schedule.Polynomial
		log := logOf(o)
		var again bytes.Buffer
		if got := printed(must(replay.Run(strings.NewReader(log), replay.Options{Log: &again}))); got != "All 300 decisions are the same as recorded.\n" {
			t.Errorf("%s: %s", mode, got)
		}
		// The new log is the old one, with a start before it.
		_, rest, _ := strings.Cut(again.String(), "\n")
		if got, want := slices.Sorted(strings.Lines(rest)), slices.Sorted(strings.Lines(log)); !slices.Equal(got, want) {
			t.Errorf("%s: the new log has other lines: %d for %d", mode, len(got), len(want))
		}
	}
}

func TestAnotherPluginIsPlacedExactly(t *testing.T) {
	log := logOf(recipe.Options{Mode: recipe.Monitor})
	var again bytes.Buffer
	s := must(replay.Run(strings.NewReader(log), replay.Options{Config: halverConfig(t, "from: 41, to: 50, stop: yes"), Log: &again}))
	want := []replay.Difference{
		{Field: "step_size", Steps: 10, First: 41, Last: 50, Recorded: 0.025, Replayed: 0.0125},
		{Field: "step_rule", Steps: 10, First: 41, Last: 50, Recorded: "", Replayed: "halver"},
		{Field: "stop", Steps: 1, First: 50, Last: 50, Recorded: false, Replayed: true},
	}
	if s.Steps != 52 || s.Differing != 10 || !slices.Equal(s.Differences, want) || math.Abs(s.StepRatio.Mean-math.Pow(0.5, 10./50)) > 1e-12 {
		t.Errorf("%+v", s)
	}
	if text := printed(s); !strings.Contains(text, "from 0.5 (step 41) to 1 (step 1)") || !strings.Contains(text, "stopped the run at step 50: enough") {
		t.Error(text)
	}

	// The new log names the plugin but not its command, so it is reproduced only with the configuration.
	if text := printed(must(replay.Run(bytes.NewReader(again.Bytes()), replay.Options{}))); !strings.Contains(text, `the run had the plugin "halver"`) {
		t.Error(text)
	}
	if s := must(replay.Run(&again, replay.Options{Config: halverConfig(t, "from: 41, to: 50, stop: yes")})); s.Differing != 0 || s.Notes != nil {
		t.Errorf("%+v", s)
	}
}

func TestConfigurationGoesOverTheRecordedChain(t *testing.T) {
	o := recipe.Options{Mode: recipe.Guard}
	o.Settings.StepSize.Schedule = schedule.Polynomial
	log := logOf(o)
	for text, differs := range map[string]bool{
		"settings: {stepsize: {power: 0.5}}": false, "settings: {stepsize: {power: 0.9}}": true, "mode: auto": true, "without: stepsize": true,
	} {
		if s := must(replay.Run(strings.NewReader(log), replay.Options{Config: configFile(t, text)})); s.Differing > 0 != differs {
			t.Errorf("%s: %s", text, printed(s))
		}
	}
}

func TestImperfectLogs(t *testing.T) {
	log := logOf(recipe.Options{})
	lines := slices.Collect(strings.Lines(log))
	var steps []int
	for i, line := range lines {
		if strings.Contains(line, `"event":"step"`) {
			steps = append(steps, i)
		}
	}
	at := steps[20]
	before, after := strings.Join(lines[:at], ""), strings.Join(lines[at+1:], "")
	for name, c := range map[string]struct{ log, want string }{
		"BOM and CRLF":   {"\ufeff" + strings.ReplaceAll(log, "\n", "\r\n"), "All 300 decisions"},
		"cut off":        {before + lines[at][:100], "last line is cut off"},
		"gap":            {before + after, "lacks steps before step 22"},
		"no beginning":   {after, "does not describe its chain"},
		"damaged":        {before + lines[at][:100] + "\n" + after, fmt.Sprintf("line %d is damaged", at+1)},
		"a resumed run":  {log + log[strings.LastIndex(log[:strings.LastIndex(log, `"event":"step"`)], "\n")+1:], "resumed from a checkpoint"},
		"two runs":       {log + log, "more than one run"},
		"no steps":       {"loss,step\n1,2\n", "it has no steps"},
		"no observation": {`{"event":"step","step":1,"loss":1,"step_size":1,"batch_size":1}`, "line 1: the step has no observation"},
		"later chain":    {`{"event":"start","format":1,"chain":{"colour":1}}`, "a chain that this release cannot build"},
	} {
		s, err := replay.Run(strings.NewReader(c.log), replay.Options{})
		got := fmt.Sprint(err)
		if err == nil {
			got = printed(s)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

// BenchmarkMillionSteps replays a file of a million steps, beside merely reading it.
func BenchmarkMillionSteps(b *testing.B) {
	path := filepath.Join(b.TempDir(), "run.jsonl")
	file := must(os.Create(path))
	buffer := bufio.NewWriter(file)
	train(buffer, recipe.Options{}, 1e6)
	if err := errors.Join(buffer.Flush(), file.Close()); err != nil {
		b.Fatal(err)
	}
	b.Run("read", func(b *testing.B) {
		for b.Loop() {
			log := must(os.Open(path))
			for _, err := range runlog.NewReader(log).All() {
				if err != nil {
					b.Fatal(err)
				}
			}
			log.Close()
		}
	})
	b.Run("replay", func(b *testing.B) {
		for b.Loop() {
			if s := must(replay.RunFile(path, "", replay.Options{})); s.Differing > 0 {
				b.Fatal(printed(s))
			}
		}
	})
}

func TestARunThatRanAheadIsReproduced(t *testing.T) {
	var log strings.Builder
	c := must(recipe.New(recipe.Options{Logger: new(zerolog.New(&log))}))
	simulation := conformance.Simulation{Budget: 8 * 300, Distort: func(step int, o *chain.Observation) {
		if o.Late = true; step%50 == 49 {
			o.Loss = math.NaN()
		}
	}}
	for range 300 {
		must(simulation.Step(c))
	}
	summary := must(replay.Run(strings.NewReader(log.String()), replay.Options{}))
	if late := strings.Count(log.String(), `"late":true`); late < 100 || summary.Differing != 0 {
		t.Errorf("%d steps were late, and the replay says:\n%s", late, printed(summary))
	}
}
