package conformance_test

import (
	"encoding/json"
	"errors"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/conformance"
)

var (
	result = chain.NewNumber("result")
	other  = chain.NewNumber("other")
)

type state struct {
	Sum     float64
	History []int64
}

// monitor is a sound plugin but for its fault.
type monitor struct {
	chain.JSONState[state]
	spec    chain.Spec
	fault   func(m *monitor, in *chain.Input, out *chain.Output) error
	restore func(m *monitor, data []byte) error
	unsaved float64
	kept    *chain.Input
}

func (m *monitor) Spec() chain.Spec { return m.spec }

func (m *monitor) Step(in *chain.Input, out *chain.Output) error {
	m.State.Sum += math.Tanh(in.Observation.Loss)
	out.Set(result, m.State.Sum)
	if m.fault == nil {
		return nil
	}
	return m.fault(m, in, out)
}

func (m *monitor) Restore(version int, data []byte) error {
	if m.restore != nil {
		return m.restore(m, data)
	}
	return m.JSONState.Restore(version, data)
}

type neighbour struct{}

func (neighbour) Spec() chain.Spec {
	return chain.Spec{Name: "a_neighbour", Role: chain.Monitor, Provides: []chain.Signal{other}}
}

func (neighbour) Step(_ *chain.Input, out *chain.Output) error {
	out.Set(other, 7)
	out.Measure = chain.MeasureSampleGrads
	return nil
}

func subject(template monitor) conformance.Subject {
	template.spec = chain.Spec{Name: "monitor", Role: chain.Monitor, Provides: []chain.Signal{result}, Needs: []chain.Signal{chain.NewLabel("absent")}}
	return conformance.Subject{
		New:    func() (chain.Plugin, error) { return new(template), nil },
		Others: func() ([]chain.Plugin, error) { return []chain.Plugin{neighbour{}}, nil },
	}
}

func TestSoundPluginPassesEveryCheck(t *testing.T) {
	results := conformance.Check(subject(monitor{}))
	if len(results) != 8 || results[7].Err != nil {
		t.Fatal(results)
	}
}

func TestFaultyPluginsAreCaught(t *testing.T) {
	type (
		in  = *chain.Input
		out = *chain.Output
	)
	step := func(fault func(*monitor, in, out)) monitor {
		return monitor{fault: func(m *monitor, i in, o out) error { fault(m, i, o); return nil }}
	}
	var global float64
	for _, c := range []struct {
		name, check, message string
		plugin               monitor
	}{
		{"error", "ordinary runs", "step 1: broken", monitor{fault: func(*monitor, in, out) error { return errors.New("broken") }}},
		{"oversteps its role", "ordinary runs", "cannot set the step size", step(func(_ *monitor, _ in, o out) { o.StepSize = chain.Known(1) })},
		{"undeclared output", "ordinary runs", "does not declare", step(func(_ *monitor, _ in, o out) { o.Set(other, 1) })},
		{"edits the loss", "ordinary runs", "changed its input", step(func(_ *monitor, i in, _ out) { i.Observation.Loss++ })},
		{"edits a gradient", "ordinary runs", "changed its input", step(func(_ *monitor, i in, _ out) {
			for _, row := range i.Observation.SampleGrads {
				row[3] *= 2
			}
		})},
		{"edits a signal", "ordinary runs", "changed its input", step(func(_ *monitor, i in, _ out) { i.Signals.Put(chain.Reading{Signal: other}) })},
		{"changes its spec", "ordinary runs", "Spec changed", step(func(m *monitor, _ in, _ out) { m.spec.Doc += "." })},
		{"stops without a reason", "ordinary runs", "without a reason", step(func(_ *monitor, _ in, o out) { o.Stop = true })},
		{"random", "determinism", "in place of", step(func(_ *monitor, _ in, o out) { o.Set(result, rand.Float64()) })},
		{"global", "determinism", "in place of", step(func(_ *monitor, _ in, o out) { global++; o.Set(result, global) })},
		{"unsaved field", "save and restore", "not saved", step(func(m *monitor, _ in, o out) { m.unsaved++; o.Set(result, m.unsaved) })},
		{"restore adds", "save and restore", "later state", monitor{restore: func(m *monitor, data []byte) error {
			var s state
			err := json.Unmarshal(data, &s)
			m.State.Sum += s.Sum
			return err
		}}},
		{"accepts junk", "damaged state", "accepted", monitor{restore: func(m *monitor, data []byte) error {
			_ = json.Unmarshal(data, &m.State)
			return nil
		}}},
		{"loses its state to junk", "damaged state", "refused changed it", monitor{restore: func(m *monitor, data []byte) error {
			m.State = state{}
			return json.Unmarshal(data, &m.State)
		}}},
		{"undeclared signal", "declared inputs", "does not declare", step(func(_ *monitor, i in, o out) { o.SetValue(result, i.Signals.Number(other)) })},
		{"gradients not asked for", "declared inputs", "did not ask", step(func(_ *monitor, i in, o out) {
			o.Set(result, float64(len(i.Observation.SampleGrads)))
		})},
		{"keeps its input", "borrowed input", "keeps a reference", step(func(m *monitor, i in, o out) {
			if m.kept != nil && m.kept.Observation.BatchSize == 0 {
				o.Set(result, 0)
			}
			m.kept = i
		})},
		{"divides by the gradient", "hostile observations", "zero gradients", step(func(_ *monitor, i in, o out) { o.Set(result, 1/i.Observation.GradNormSq) })},
		{"logarithm of the loss", "hostile observations", "negative loss", step(func(_ *monitor, i in, o out) { o.Set(result, math.Log(i.Observation.Loss)) })},
		{"divides by zero", "hostile observations", "panicked", step(func(_ *monitor, i in, o out) { o.Set(result, float64(1/(i.Observation.BatchSize-1))) })},
		{"state overflows", "hostile observations", "cannot be saved", step(func(m *monitor, i in, o out) {
			o.Reset()
			m.State.Sum += math.Pow(i.Observation.GradNormSq, 4)
		})},
		{"keeps history", "bounded state", "keeps growing", step(func(m *monitor, i in, _ out) {
			if i.Step%20 == 0 {
				m.State.History = append(m.State.History, i.Step)
			}
		})},
	} {
		t.Run(c.name, func(t *testing.T) {
			results := conformance.Check(subject(c.plugin))
			last := results[len(results)-1]
			if last.Err == nil || last.Check != c.check || !strings.Contains(last.Err.Error(), c.message) {
				t.Errorf("got %s: %v; want %s: ...%s...", last.Check, last.Err, c.check, c.message)
			}
		})
	}
}

func TestSimulationTrainsToItsNoiseFloor(t *testing.T) {
	c, err := chain.New()
	if err != nil {
		t.Fatal(err)
	}
	var simulation conformance.Simulation
	var loss float64
	for step := range 3000 {
		if _, err := simulation.Step(c); err != nil {
			t.Fatal(err)
		}
		if step >= 1000 {
			loss += c.Last().Observation.Loss / 2000
		}
	}
	if floor := 0.5 * 0.5 / 2; math.Abs(loss/floor-1) > 0.05 {
		t.Errorf("the mean loss is %g; want about %g", loss, floor)
	}
}
