package logging_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/logging"
)

type scripted struct {
	spec chain.Spec
	step func(step int64, out *chain.Output)
}

func (s scripted) Spec() chain.Spec { return s.spec }

func (s scripted) Step(in *chain.Input, out *chain.Output) error {
	s.step(in.Step%6, out)
	return nil
}

func limit(name string, bounds ...float64) scripted {
	reason := name + " says so"
	return scripted{chain.Spec{Name: name, Role: chain.Limit}, func(step int64, out *chain.Output) {
		out.StepSize, out.Reason = chain.Known(bounds[step]), reason
	}}
}

// eventful returns a chain whose regime, batch and binding limit change in a cycle of six steps.
func eventful(t testing.TB, logger zerolog.Logger) *chain.Chain {
	c, err := chain.New(
		logging.New(logger, nil), limit("cap", 9, 0.5, 0.5, 0.5, 9, 9), limit("brake", 9, 9, 9, 0.1, 9, 9),
		scripted{chain.Spec{Name: "regime", Role: chain.Monitor, Provides: []chain.Signal{signals.Regime}}, func(step int64, out *chain.Output) {
			out.SetLabel(signals.Regime, [...]string{"", "undetermined", "geometry", "geometry", "geometry", "geometry"}[step])
		}},
		scripted{chain.Spec{Name: "growth", Role: chain.BatchScheduler}, func(step int64, out *chain.Output) {
			out.BatchSize, out.Reason = [...]int{256, 256, 256, 256, 512, 512}[step], "noise"
		}},
	)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func step(t testing.TB, c *chain.Chain, loss float64) {
	o := chain.Observation{
		Loss: loss, BatchSize: 256, GradNormSq: 1, OwnStepSize: chain.Known(1), Parts: 2, PartNormSq: chain.Known(2),
		Probe: chain.Probe{Curvature: 1, StepNormSq: 1}, Optimizer: chain.Optimizer{Momentum: 0.9},
	}
	if _, err := c.Step(&o); err != nil {
		t.Fatal(err)
	}
}

func TestEachChangeIsLoggedOnceAcrossARestart(t *testing.T) {
	var log bytes.Buffer
	logger := zerolog.New(&log).With().Str("job", "mine").Logger()
	c := eventful(t, logger)
	for _, loss := range []float64{1, 1, math.NaN(), 1, 1, 1, 1} {
		step(t, c, loss)
		saved, err := c.Save()
		if c = eventful(t, logger); err != nil || c.Restore(saved) != nil {
			t.Fatal("the state was lost", err)
		}
	}
	var got []string
	for line := range strings.Lines(log.String()) {
		var e struct {
			Level, Event, Job, Message string
			Step, Format               int
		}
		if err := json.Unmarshal([]byte(line), &e); err != nil || e.Job != "mine" || (e.Format == 1) != (got == nil) {
			t.Fatalf("%s: %v", line, err)
		}
		got = append(got, strings.TrimSpace(fmt.Sprintln(e.Step, e.Level, e.Event, e.Message)))
	}
	want := []string{
		"1 info step",
		"2 info step",
		"2 info limit_binding cap limits the step: cap says so",
		"3 info skipped_step",
		"3 warn skip the step was skipped: the loss or the gradient is not finite (NaN or Inf)",
		"3 info step",
		"3 info regime_change the noise regime changed from undetermined to geometry",
		"4 info step",
		"4 info limit_released cap no longer limits the step: another limit is tighter",
		"4 info limit_binding brake limits the step: brake says so",
		"5 info step",
		"5 info batch_change the batch size changes from 256 to 512: noise",
		"5 info limit_released brake no longer limits the step: the wanted step is within the limit",
		"6 info step",
	}
	if !slices.Equal(got, want) {
		t.Errorf("logged\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestAShortLastBatchIsNoChange(t *testing.T) {
	var log bytes.Buffer
	c, _ := chain.New(logging.New(zerolog.New(&log), nil))
	for _, size := range []int{32, 7, 32} {
		if _, err := c.Step(&chain.Observation{BatchSize: size}); err != nil {
			t.Fatal(err)
		}
	}
	if n := strings.Count(log.String(), "\n"); n != 3 {
		t.Errorf("three steps logged\n%s", &log)
	}
}

func TestLevelWarnKeepsOnlyTrouble(t *testing.T) {
	var log bytes.Buffer
	c := eventful(t, zerolog.New(&log).Level(zerolog.WarnLevel))
	for _, loss := range []float64{1, 1, math.Inf(1), 1} {
		step(t, c, loss)
	}
	if strings.Count(log.String(), "\n") != 1 || !strings.Contains(log.String(), `"event":"skip"`) {
		t.Errorf("logged\n%s", &log)
	}
}

func BenchmarkStep(b *testing.B) {
	for name, logger := range map[string]zerolog.Logger{"on": zerolog.New(io.Discard), "off": zerolog.Nop()} {
		b.Run(name, func(b *testing.B) {
			c := eventful(b, logger)
			b.ReportAllocs()
			for b.Loop() {
				step(b, c, 1)
			}
		})
	}
}
