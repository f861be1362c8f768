package conformance

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// playAll gives each recording to a fresh plugin, through a fresh stepper.
func (s *Subject) playAll(recordings []recording, newStepper func(chain.Spec) stepper) error {
	for _, r := range recordings {
		if err := s.with(func(p chain.Plugin) error { return r.play(p, 0, len(r.calls), newStepper(p.Spec())) }); err != nil {
			return err
		}
	}
	return nil
}

func because(likelyCause string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", likelyCause, err)
}

func checkDeterminism(s *Subject, recordings []recording) error {
	return because("the same inputs gave another result, as a clock, a global or an unseeded random number would",
		s.playAll(recordings, func(chain.Spec) stepper { return asRecorded }))
}

// checkResume hands the run to a fresh plugin at several points, and then takes a used one back to an earlier point.
func checkResume(s *Subject, recordings []recording) error {
	const hint = "a restored plugin went on differently, so some of its state is not saved"
	for _, r := range recordings {
		var state []byte
		from, n := 0, len(r.calls)
		for _, to := range []int{min(3, n), max(min(3, n), n/3), n * 7 / 8, n} {
			err := s.with(func(p chain.Plugin) (err error) {
				if err := restore(p, state); err != nil {
					return fmt.Errorf("it refused its own state: %w", err)
				}
				if err := r.play(p, from, max(from, to), asRecorded); err != nil {
					return because(hint, err)
				}
				if to == n && len(state) > 0 {
					return because("Restore left some of the later state in place", errors.Join(restore(p, state), r.play(p, from, n, asRecorded)))
				}
				state, err = save(p)
				return err
			})
			if err != nil {
				return err
			}
			from = max(from, to)
		}
	}
	return nil
}

func checkDamagedState(s *Subject, recordings []recording) error {
	r := recordings[0]
	if len(r.final) == 0 {
		return nil
	}
	return s.with(func(p chain.Plugin) error {
		half := len(r.calls) / 2
		if err := r.play(p, 0, half, asRecorded); err != nil {
			return err
		}
		if restore(p, []byte("\x00\xffnot a saved state")) == nil {
			return errors.New("it accepted bytes that are not a saved state")
		}
		if err := r.play(p, half, len(r.calls), asRecorded); err != nil {
			return because("a state that it refused changed it", err)
		}
		_ = restore(p, r.final[:len(r.final)/2]) // Not every format can tell that it was cut off, but none may panic.
		return nil
	})
}

// checkDeclaredInputs shows the plugin only what it would get in another process.
func checkDeclaredInputs(s *Subject, recordings []recording) error {
	return because("it reads a signal that it does not declare, or per-sample gradients that it did not ask for",
		s.playAll(recordings, func(spec chain.Spec) stepper {
			declared := slices.Concat(spec.Needs, spec.Uses, spec.Provides)
			step, asked, asking := int64(-1), chain.Measure(0), spec.FirstMeasure
			return func(p chain.Plugin, in *chain.Input, out *chain.Output) error {
				in = copyInput(in, func(s chain.Signal) bool { return spec.Role == chain.Sink || slices.Contains(declared, s) })
				if in.Step != step {
					step, asked = in.Step, asking
				}
				if !asked.Has(chain.MeasureSampleGrads) {
					in.Observation.SampleGrads = nil
				}
				err := p.Step(in, out)
				asking = out.Measure
				return err
			}
		}))
}

// checkBorrowedInput overwrites each input after its step, as a loop that reuses its memory does.
func checkBorrowedInput(s *Subject, recordings []recording) error {
	return because("it keeps a reference to its input; copy what is needed later", s.playAll(recordings, func(chain.Spec) stepper {
		return func(p chain.Plugin, in *chain.Input, out *chain.Output) error {
			in = copyInput(in, everySignal)
			err := p.Step(in, out)
			for _, row := range in.Observation.SampleGrads {
				for i := range row {
					row[i] = math.Pi
				}
			}
			clear(in.Events)
			*in = chain.Input{}
			return err
		}
	}))
}

func checkHostile(s *Subject, _ []recording) error {
	for _, run := range hostileRuns {
		if _, err := s.record(run); err != nil {
			return err
		}
	}
	return nil
}

// checkBoundedState compares the largest state in each half of a long run. One that grows with the steps doubles.
func checkBoundedState(s *Subject, _ []recording) error {
	const steps, stride, slack = 20_000, 250, 256
	var largest [2]int
	o := &observer{}
	longRun := scenario{"a long run", func() *Simulation {
		return &Simulation{Seed: 5, Distort: func(_ int, o *chain.Observation) { o.FixedBatch = true }}
	}}
	err := s.train(longRun, steps, o, func(step int) error {
		if step%stride != 0 {
			return nil
		}
		state, err := save(o.plugin)
		half := &largest[(step-1)/(steps/2)]
		*half = max(*half, len(state))
		return err
	})
	if err == nil && largest[1] > largest[0]*3/2+slack {
		return fmt.Errorf("its state keeps growing: %d bytes within %d steps, and %d within %d", largest[0], steps/2, largest[1], steps)
	}
	return err
}
