// Package bound answers what Theorem 1 says of a problem that is given by numbers or by a run's log.
package bound

import (
	"cmp"
	"fmt"
	"io"
	"math"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/pkg/theory"
)

// Request is a question to Theorem 1. Each nil or zero field has a default.
type Request struct {
	// L, A, B, C and Gap override what a log gives. With Batch, and no log, A, B and C are those of one sample.
	L, A, B, C, Gap *float64
	// FStar turns the losses of a file into gaps.
	FStar *float64
	Batch int
	Sampling

	// Schedule is empty for all four.
	Schedule schedule.Kind
	Power    float64
	// StepSize is 0 for the one that makes each bound least.
	StepSize float64
	Steps    int64
	// Target is the wanted bound on ‖∇f‖².
	Target *float64
}

// Answer holds the constants in force and what follows from them. A bound that is infinite is unknown.
type Answer struct {
	theory.Problem
	// Source says in words where the constants came from.
	Source string `json:"source"`
	// StepCap is 2/(L·B).
	StepCap chain.Value `json:"step_cap"`
	// Probabilities are the best ones, if those were asked for.
	Probabilities []float64 `json:"probabilities,omitempty"`
	// Run is there if a file gave the steps of one.
	Run       *Run       `json:"run,omitempty"`
	Steps     int64      `json:"steps"`
	Target    float64    `json:"target"`
	Schedules []Forecast `json:"schedules"`
	Notes     []string   `json:"notes,omitempty"`
}

// Forecast is what one schedule guarantees a priori.
type Forecast struct {
	Schedule schedule.Kind `json:"schedule"`
	Rate     string        `json:"rate"`
	// Bound holds after Answer.Steps with StepSize.
	StepSize float64     `json:"step_size"`
	Bound    chain.Value `json:"bound"`
	// Vacuous says why the bound is no better than 2·L·gap, which holds before any step. It is empty if it is better.
	Vacuous string `json:"vacuous,omitzero"`
	// StepsNeeded reach Answer.Target with StepSizeNeeded. They are nil if no number of steps does, and Nearest is
	// then the least bound.
	StepsNeeded    *int64      `json:"steps_needed"`
	StepSizeNeeded chain.Value `json:"step_size_needed,omitzero"`
	Nearest        chain.Value `json:"nearest,omitzero"`
}

const (
	defaultSteps = 1000
	// The default target is this share of 2·L·gap, which ‖∇f(x₀)‖² cannot exceed.
	defaultTargetShare = 0.01
)

// Ask answers the request. file is nil, or holds a log, or a table with the columns step_size and loss.
func Ask(r Request, file io.Reader) (*Answer, error) {
	if err := r.validate(); err != nil {
		return nil, err
	}
	a := &Answer{
		Problem: theory.Problem{L: 1, Constants: es.Constants{A: 0, B: 1, C: 1}, Gap: 1},
		Source:  "the flags and their defaults",
	}
	var err error
	if file == nil {
		err = a.settle(&r)
	} else {
		err = a.read(&r, file)
	}
	if err != nil {
		return nil, err
	}
	if r.StepSize >= a.MaxStep() {
		return nil, fmt.Errorf("the step size %g is not admissible: Theorem 1 needs it under 2/(L·B) = %g", r.StepSize, a.MaxStep())
	}
	a.StepCap, a.Steps = es.Limit(a.MaxStep()), cmp.Or(r.Steps, a.Steps, defaultSteps)
	a.Target = or(r.Target, min(es.Unbounded, defaultTargetShare*a.trivial()))
	for _, kind := range schedule.Kinds() {
		if r.Schedule == "" || r.Schedule == kind {
			a.forecast(theory.Schedule{Kind: kind, Power: r.Power}, r.StepSize)
		}
	}
	return a, nil
}

func or(given *float64, fallback float64) float64 {
	if given != nil {
		return *given
	}
	return fallback
}

func (r *Request) validate() error {
	switch {
	case r.Steps < 0 || r.Steps > theory.MaxSteps:
		return fmt.Errorf("the number of steps is %d; it must be between 1 and %g", r.Steps, theory.MaxSteps)
	case r.Batch < 0:
		return fmt.Errorf("the batch size is %d; it must be at least 1", r.Batch)
	case !(r.StepSize >= 0):
		return fmt.Errorf("the step size is %g; it must be above 0", r.StepSize)
	case !(or(r.Target, 1) > 0 && or(r.Target, 1) <= math.MaxFloat64):
		return fmt.Errorf("the target is %g; it must be finite and above 0", *r.Target)
	case !(math.Abs(or(r.FStar, 0)) <= math.MaxFloat64):
		return fmt.Errorf("f* is %g; it must be finite", *r.FStar)
	}
	r.Power = cmp.Or(r.Power, schedule.DefaultPower)
	return cmp.Or(cmp.Or(r.Schedule, schedule.Constant).Validate(), theory.Schedule{Kind: schedule.Polynomial, Power: r.Power}.Validate())
}

// settle applies the request's numbers to the problem.
func (a *Answer) settle(r *Request) error {
	a.L, a.Gap, a.Constants = or(r.L, a.L), or(r.Gap, a.Gap), r.override(a.Constants)
	if err := a.Validate(); err != nil {
		return err
	}
	if r.isSet() {
		return a.sample(r)
	}
	if r.Batch > 0 {
		a.Constants = a.ForBatch(float64(r.Batch))
		a.Source += fmt.Sprintf(", by equation (10) for batches of %d", r.Batch)
	}
	return nil
}

func (r *Request) override(c es.Constants) es.Constants {
	return es.Constants{A: or(r.A, c.A), B: or(r.B, c.B), C: or(r.C, c.C)}
}

func (a *Answer) forecast(s theory.Schedule, stepSize float64) {
	plan := a.Plan(s, a.Steps, stepSize)
	f := Forecast{Schedule: s.Kind, Rate: s.Rate(), StepSize: plan.StepSize, Bound: es.Limit(plan.Bound)}
	f.Vacuous = a.whyVacuous(s, plan)
	if needed, ok := a.StepsFor(a.Target, s, stepSize); ok {
		f.StepsNeeded, f.StepSizeNeeded = &needed.Steps, chain.Known(needed.StepSize)
	} else {
		f.Nearest = es.Limit(needed.Bound)
	}
	a.Schedules = append(a.Schedules, f)
}
