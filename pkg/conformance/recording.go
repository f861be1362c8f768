package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// recording is what a plugin saw and answered in one scenario.
type recording struct {
	scenario string
	calls    []call
	// final is its state at the end.
	final []byte
}

type call struct {
	in     *chain.Input
	answer answer
}

// answer is an Output in a form that can be kept and compared.
type answer struct {
	fields   chain.Output
	readings []chain.Reading
}

func answerOf(out *chain.Output) answer {
	fields := chain.Output{
		StepSize: out.StepSize, BatchSize: out.BatchSize, Skip: out.Skip, Keep: out.Keep, GoBack: out.GoBack, Stop: out.Stop,
		Reason: out.Reason, Measure: out.Measure, Events: append([]chain.Event(nil), out.Events...),
	}
	return answer{fields, slices.Collect(out.Readings())}
}

func (a answer) String() string {
	f, text := &a.fields, ""
	add := func(isSet bool, format string, args ...any) {
		if isSet {
			text += fmt.Sprintf(" "+format, args...)
		}
	}
	add(f.StepSize.IsKnown(), "step_size=%v", f.StepSize.Or(0))
	add(f.BatchSize != 0, "batch_size=%d", f.BatchSize)
	add(f.Skip, "skip")
	add(f.Keep, "keep")
	add(f.GoBack, "go_back")
	add(f.Stop, "stop")
	add(f.Reason != "", "reason=%q", f.Reason)
	add(f.Measure != 0, "measure=%v", f.Measure.Names())
	add(len(f.Events) > 0, "events=%v", f.Events)
	for _, r := range a.readings {
		add(r.Number.IsKnown(), "%s=%v", r.Signal.Name(), r.Number.Or(0))
		add(!r.Number.IsKnown(), "%s=%q", r.Signal.Name(), r.Label)
	}
	return "{" + text + " }"
}

// copyInput makes a deep copy that has only the signals that keep accepts.
func copyInput(in *chain.Input, keep func(chain.Signal) bool) *chain.Input {
	c := *in
	c.Signals, c.Events, c.Observation.SampleGrads = chain.Board{}, append([]chain.Event(nil), in.Events...), nil
	for r := range in.Signals.All() {
		if keep(r.Signal) {
			c.Signals.Put(r)
		}
	}
	for _, row := range in.Observation.SampleGrads {
		c.Observation.SampleGrads = append(c.Observation.SampleGrads, slices.Clone(row))
	}
	return &c
}

func everySignal(chain.Signal) bool { return true }

// observer stands for the plugin in a real chain, and holds it to the contract of one step.
type observer struct {
	plugin chain.Plugin
	spec   chain.Spec
	// calls are kept, and inputs compared, only if isRecording.
	isRecording bool
	calls       []call
	fault       error
}

func (o *observer) Spec() chain.Spec { return o.spec }

func (o *observer) Step(in *chain.Input, out *chain.Output) error {
	var before *chain.Input
	if o.isRecording {
		before = copyInput(in, everySignal)
	}
	if o.fault = contained(func() error { return o.plugin.Step(in, out) }); o.fault == nil {
		o.fault = out.Check(&o.spec)
	}
	if o.isRecording && o.fault == nil {
		o.calls = append(o.calls, call{before, answerOf(out)})
		o.fault = o.checkManners(before, in, out)
	}
	return o.fault
}

func (o *observer) checkManners(before, in *chain.Input, out *chain.Output) error {
	switch {
	case !reflect.DeepEqual(before, copyInput(in, everySignal)):
		return errors.New("it changed its input")
	case !reflect.DeepEqual(o.spec, o.plugin.Spec()):
		return errors.New("its Spec changed")
	case (out.Skip || out.Stop) && out.Reason == "":
		return errors.New("it skipped a step or stopped the run without a reason")
	case slices.ContainsFunc(out.Events, func(e chain.Event) bool { return e.Name == "" || e.Message == "" }):
		return errors.New("it emitted an event without a name or a message")
	}
	return nil
}

// train runs a fresh plugin in a chain, and calls after with the number of steps so far.
func (s *Subject) train(run scenario, steps int, o *observer, after func(steps int) error) error {
	err := s.with(func(plugin chain.Plugin) error {
		o.plugin, o.spec = plugin, plugin.Spec()
		c, err := s.surround(o)
		if err != nil {
			return err
		}
		defer c.Close()
		simulation := run.simulation()
		for step := 1; step <= steps; step++ {
			if _, err = simulation.Step(c); err == nil && o.fault == nil {
				err = after(step)
			}
			if err := errors.Join(err, o.fault); err != nil {
				return fmt.Errorf("at step %d: %w", step, err)
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("with %s: %w", run.name, err)
	}
	return nil
}

func (s *Subject) record(run scenario) (recording, error) {
	r, o := recording{scenario: run.name}, &observer{isRecording: true}
	err := s.train(run, scenarioSteps, o, func(step int) (err error) {
		if step%20 == 0 || step == scenarioSteps {
			r.final, err = save(o.plugin)
		}
		return err
	})
	r.calls = o.calls
	return r, err
}

// stepper gives a plugin a recorded input.
type stepper func(p chain.Plugin, in *chain.Input, out *chain.Output) error

func asRecorded(p chain.Plugin, in *chain.Input, out *chain.Output) error { return p.Step(in, out) }

// play gives p the calls from index from up to to, and expects the recorded answers, and at the end the recorded state.
func (r *recording) play(p chain.Plugin, from, to int, step stepper) error {
	for _, c := range r.calls[from:to] {
		var out chain.Output
		if err := step(p, c.in, &out); err != nil {
			return fmt.Errorf("with %s, at step %d: %w", r.scenario, c.in.Step+1, err)
		}
		if got := answerOf(&out); !reflect.DeepEqual(got, c.answer) {
			return fmt.Errorf("with %s, at step %d, it answered %v in place of %v", r.scenario, c.in.Step+1, got, c.answer)
		}
	}
	if to < len(r.calls) {
		return nil
	}
	state, err := save(p)
	if err == nil && !bytes.Equal(state, r.final) {
		err = fmt.Errorf("with %s, it ended in the state %.200q in place of %.200q", r.scenario, state, r.final)
	}
	return err
}
