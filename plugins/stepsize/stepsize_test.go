package stepsize_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/internal/plugintest"
	"github.com/estune/estune/plugins/stepsize"
)

// newRig gives a step of 0.1 on the automatic side, before a decay of a half.
func newRig(t *testing.T, s stepsize.Settings, own bool, others ...chain.Plugin) *plugintest.Rig {
	r := plugintest.New(t, plugintest.Must(stepsize.New(s, own)), others...)
	r.Given = plugintest.Signals{signals.AutoStep: 0.4, signals.WarmUp: 0.25, signals.Decay: 0.5}
	return r
}

func TestEachScheduleFollowsItsClosedFormInSamples(t *testing.T) {
	for settings, factor := range map[stepsize.Settings]func(k float64) float64{
		{Schedule: schedule.Constant}:                func(float64) float64 { return 1 },
		{Schedule: schedule.Harmonic}:                func(k float64) float64 { return 1 / (k + 1) },
		{Schedule: schedule.Polynomial}:              func(k float64) float64 { return 1 / math.Sqrt(k+1) },
		{Schedule: schedule.Polynomial, Power: 0.25}: func(k float64) float64 { return 1 / math.Sqrt(math.Sqrt(k+1)) },
		{Schedule: schedule.Cosine}:                  func(k float64) float64 { return math.Pow(math.Cos(math.Pi*k/40), 2) },
	} {
		for _, own := range []bool{false, true} {
			r, k := newRig(t, settings, own), 0
			for _, batches := range []int{1, 1, 1, 2, 4, 4, 4, 3} {
				d := r.Step(chain.Observation{BatchSize: 8 * batches, Budget: 8 * 20, OwnStepSize: chain.Known(0.1)})
				plugintest.Near(t, fmt.Sprint(settings, own, k), d.StepSize, 0.1*factor(float64(k)), 1e-12)
				k += batches
			}
		}
	}
}

func TestWithNoScheduleOnlyTheAutomaticStepDecays(t *testing.T) {
	for own, want := range map[bool]float64{false: 0.05, true: 3} {
		d := newRig(t, stepsize.Settings{}, own).Repeat(5, chain.Observation{OwnStepSize: chain.Known(3), Budget: 80})
		plugintest.Near(t, "the step", d.StepSize, want, 1e-12)
	}
}

func TestGrowthThatWasAskedForAndFollowedScalesTheLoopsOwnStep(t *testing.T) {
	for name, c := range map[string]struct {
		own, isAdam bool
		asked, ran  int
		want        float64
	}{
		"SGD":                {true, false, 32, 32, 4},
		"Adam":               {true, true, 32, 32, 2},
		"not followed":       {true, false, 32, 8, 1},
		"a short batch":      {true, false, 32, 2, 1},
		"not asked for":      {true, false, 0, 32, 1},
		"more than that":     {true, false, 16, 32, 2},
		"the automatic step": {false, false, 32, 32, 0.05},
	} {
		r := newRig(t, stepsize.Settings{}, c.own, plugintest.Func{Role: chain.BatchScheduler, Do: func(_ *chain.Input, out *chain.Output) { out.BatchSize = c.asked }})
		o := chain.Observation{OwnStepSize: chain.Known(1), Optimizer: chain.Optimizer{Preconditioned: c.isAdam}}
		r.Step(o)
		o.BatchSize = c.ran
		for range 3 {
			plugintest.Near(t, name, r.Step(o).StepSize, c.want, 1e-12)
		}
	}
}

func TestWhatIsMissingIsSaidOnce(t *testing.T) {
	one := chain.Known(1)
	for name, c := range map[string]struct {
		kind schedule.Kind
		own  bool
		o    chain.Observation
		want string
	}{
		"no step to follow":      {"", true, chain.Observation{}, chain.EventUnavailable},
		"no end for the cosine":  {schedule.Cosine, true, chain.Observation{OwnStepSize: one}, chain.EventUnknownLength},
		"no end for the decay":   {"", false, chain.Observation{}, chain.EventUnknownLength},
		"an end":                 {"", false, chain.Observation{Budget: 80}, ""},
		"an end for the cosine":  {schedule.Cosine, false, chain.Observation{Budget: 80}, ""},
		"a schedule with no end": {schedule.Harmonic, false, chain.Observation{}, ""},
		"a step to follow":       {"", true, chain.Observation{OwnStepSize: one}, ""},
	} {
		r, want := newRig(t, stepsize.Settings{Schedule: c.kind}, c.own), min(1, len(c.want))
		if r.Repeat(5, c.o); len(r.Events) != want || r.Events[c.want] != want {
			t.Errorf("%s: the events are %v", name, r.Events)
		}
	}
}

func TestAnOptimizerThatHasYetToBeMeasuredTakesTrialSteps(t *testing.T) {
	for name, c := range map[string]struct {
		own, hasAuto             bool
		trial, gain, least, most float64
	}{
		"no automatic step yet": {false, false, 1e-5, 0, 1e-6, 1e-5},
		"a larger one":          {false, true, 1e-5, 1, 1e-6, 1e-5},
		"a smaller one":         {false, true, 10, 1, 0.05, 0.05},
		"the trial is over":     {false, true, 0, 1, 0.05, 0.05},
		"no step and no trial":  {false, false, 0, 1, 0, 0},
		"the loop's own step":   {true, false, 1e-5, 0, 1e-6, 1e-2},
		"once it is measured":   {true, false, 0, 1, 3, 3},
	} {
		r := newRig(t, stepsize.Settings{}, c.own)
		if !c.hasAuto {
			delete(r.Given, signals.AutoStep)
		}
		o := chain.Observation{OwnStepSize: chain.Known(3), Optimizer: chain.Optimizer{Measured: true, TrialStep: c.trial, SteadyGain: c.gain}}
		if got := r.Step(o).StepSize; got < c.least || got > c.most {
			t.Errorf("%s: the step is %g, want %g to %g", name, got, c.least, c.most)
		}
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for _, s := range []stepsize.Settings{{Schedule: "linear"}, {Power: -1}, {Power: 1.1}, {Power: math.NaN()}} {
		if _, err := stepsize.New(s, true); err == nil {
			t.Errorf("%+v was accepted", s)
		}
	}
}
