package chain_test

import (
	"bytes"
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

func TestTheTightestLimitBindsAndIsNamed(t *testing.T) {
	c := build(t, plugin("step", chain.StepScheduler, stepOf(5)),
		plugin("a", chain.Limit, stepOf(3)), plugin("b", chain.Limit, stepOf(2)), plugin("c", chain.Limit, stepOf(9)))
	if d := step(t, c, ordinary); d.StepSize != 2 || d.WantedStepSize != 5 || d.StepRule != "b" || !d.Limited() {
		t.Errorf("got %+v", d)
	}
}

func TestRequestsAreMergedAndUnknownIsNotZero(t *testing.T) {
	asks := func(m chain.Measure) func(*chain.Input, *chain.Output) {
		return func(_ *chain.Input, out *chain.Output) { out.Measure = m }
	}
	c := build(t, plugin("a", chain.Monitor, asks(chain.MeasureProbe)).provides(x), plugin("b", chain.Monitor, asks(chain.MeasureNoise)))
	want := chain.MeasureProbe | chain.MeasureNoise | chain.MeasureMetric
	if d := step(t, c, ordinary); d.Measure != want || c.Measure() != want {
		t.Errorf("asked for %v, want %v", d.Measure.Names(), want.Names())
	}
	if c.Last().Signals.Number(x).IsKnown() {
		t.Error("a signal that was never set is known")
	}
}

func TestAFaultyLimitIsNamedOnceAndLeavesItsLastValue(t *testing.T) {
	for want, fault := range map[string]func(*chain.Output) error{
		"panicked: boom":       func(*chain.Output) error { panic("boom") },
		"gone":                 func(*chain.Output) error { return errors.New("gone") },
		"step size NaN":        func(out *chain.Output) error { out.StepSize = chain.Known(math.NaN()); return nil },
		"step size -1":         func(out *chain.Output) error { out.StepSize = chain.Known(-1); return nil },
		"does not declare":     func(out *chain.Output) error { out.Set(y, 1); return nil },
		`"x" to +Inf`:          func(out *chain.Output) error { out.Set(x, math.Inf(1)); return nil },
		"cannot set the batch": func(out *chain.Output) error { out.BatchSize = 3; return nil },
	} {
		limit := plugin("shaky", chain.Limit, nil).provides(x)
		limit.step = func(in *chain.Input, out *chain.Output) error {
			if in.Step > 0 {
				return fault(out)
			}
			out.StepSize = chain.Known(2)
			out.Set(x, 7)
			return nil
		}
		var events []chain.Event
		c := build(t, plugin("step", chain.StepScheduler, stepOf(5)), limit, recorder(&events))
		for range 4 {
			if d := step(t, c, ordinary); d.StepSize != 2 || c.Last().Signals.Number(x) != chain.Known(7) {
				t.Errorf("%s: got %+v", want, d)
			}
		}
		if len(events) != 1 || events[0].Plugin != "shaky" || !strings.Contains(events[0].Message, want) || limit.State != 2 || c.Err() == nil {
			t.Errorf("%s: events %v after %d calls", want, events, limit.State)
		}
	}
}

func TestNonFiniteStepsAreSkippedWithOneEventAndEndTheRunAtLast(t *testing.T) {
	var events []chain.Event
	monitor := plugin("monitor", chain.Monitor, nil)
	c := build(t, monitor, plugin("step", chain.StepScheduler, stepOf(5)), recorder(&events))
	step(t, c, ordinary)
	bad := []chain.Observation{ordinary, ordinary, ordinary, ordinary}
	bad[0].Loss, bad[1].GradNormSq, bad[2].NonFinite, bad[3].GradNormSq = math.NaN(), math.Inf(1), true, 1e200
	for _, o := range bad {
		if d := step(t, c, o); !d.Skip || d.StepSize != 0 || d.Stop {
			t.Errorf("got %+v", d)
		}
	}
	if monitor.State != 1 || c.Steps() != 1 || c.Samples() != 8 || len(events) != 1 {
		t.Errorf("%d calls, %d steps, events %v", monitor.State, c.Steps(), events)
	}
	skips := len(bad) + 1
	for !step(t, c, bad[0]).Stop && skips < 1000 {
		skips++
	}
	if skips != 100 {
		t.Errorf("stopped after %d skips", skips)
	}
}

func save(t *testing.T, c *chain.Chain) []byte {
	t.Helper()
	state, err := c.Save()
	if err != nil {
		t.Fatal(err)
	}
	return state
}

func TestMalformedObservationsChangeNothing(t *testing.T) {
	c := build(t, plugin("monitor", chain.Monitor, nil))
	before := save(t, c)
	for _, o := range []chain.Observation{
		{},
		{BatchSize: 2, GradNormSq: -1},
		{BatchSize: 2, Parts: 3, PartNormSq: chain.Known(1)},
		{BatchSize: 2, Optimizer: chain.Optimizer{Momentum: 1}},
		{BatchSize: 2, OwnStepSize: chain.Known(math.NaN())},
	} {
		if _, err := c.Step(&o); err == nil {
			t.Errorf("%+v was accepted", o)
		}
	}
	if !bytes.Equal(before, save(t, c)) {
		t.Error("the state changed")
	}
}

func TestRestoreIsWholeOrNotAtAll(t *testing.T) {
	newChain := func() (*chain.Chain, *fake) {
		a := plugin("a", chain.Monitor, func(in *chain.Input, out *chain.Output) { out.Set(x, float64(in.Step)) }).provides(x)
		return build(t, a, plugin("b", chain.Monitor, nil)), a
	}
	source, _ := newChain()
	for range 3 {
		step(t, source, ordinary)
	}
	state := save(t, source)

	target, a := newChain()
	fresh := save(t, target)
	for _, damaged := range [][]byte{
		state[:len(state)/2],
		bytes.Replace(state, []byte(`"format":1`), []byte(`"format":2`), 1),
		bytes.Replace(state, []byte(`"b":{"version":0`), []byte(`"b":{"version":9`), 1),
	} {
		if err := target.Restore(damaged); err == nil || !bytes.Equal(fresh, save(t, target)) {
			t.Errorf("restoring %s: error %v, state %s", damaged, err, save(t, target))
		}
	}
	if err := target.Restore(state); err != nil {
		t.Fatal(err)
	}
	if a.State != 3 || target.Samples() != 24 || target.Last().Signals.Number(x) != chain.Known(2) {
		t.Errorf("restored %s from %s", save(t, target), state)
	}
}

// On a quadratic the iteration is stable just under the limit and unstable just over it.
func TestStabilityLimitAgainstTheIteration(t *testing.T) {
	for _, o := range []chain.Optimizer{{}, {Momentum: 0.9}, {Momentum: 0.9, Dampening: 0.9}, {Momentum: 0.8, Nesterov: true}} {
		end := func(stepSize float64) float64 {
			position, m := 1.0, 0.0
			for range 2000 {
				m = o.Momentum*m + (1-o.Dampening)*position
				direction := m
				if o.Nesterov {
					direction = position + o.Momentum*m
				}
				position -= stepSize * direction
			}
			return math.Abs(position)
		}
		if under, over := end(0.98*o.StabilityLimit()), end(1.02*o.StabilityLimit()); under > 1e-3 || over < 1e3 {
			t.Errorf("%+v: ends at %g under the limit and %g over it", o, under, over)
		}
	}
}
