package chain_test

import (
	"math"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

var (
	onTime = chain.Observation{Loss: 1, BatchSize: 8, GradNormSq: 2, CanGoBack: true, OwnStepSize: chain.Known(0.5)}
	late   = chain.Observation{Loss: 1, BatchSize: 8, GradNormSq: 2, CanGoBack: true, OwnStepSize: chain.Known(0.5), Late: true}
)

// planning returns a chain that has made the 50 steps before its first plan.
func planning(t *testing.T, plugins ...chain.Plugin) *chain.Chain {
	t.Helper()
	c := build(t, plugins...)
	for i := range 50 {
		if _, ok := c.Plan(); ok {
			t.Fatalf("step %d has a plan", i)
		}
		step(t, c, onTime)
	}
	return c
}

func TestALateStepIsLoggedAsItWasPlanned(t *testing.T) {
	var logged float64
	c := planning(t,
		plugin("rising", chain.StepScheduler, func(in *chain.Input, out *chain.Output) { out.StepSize = chain.Known(float64(in.Step + 1)) }),
		plugin("log", chain.Sink, func(in *chain.Input, _ *chain.Output) { logged = in.Decision.StepSize }))
	if d := step(t, c, late); d.StepSize != 50 || logged != 50 || d.Limited() {
		t.Errorf("the late step is %+v, and was logged as %g; want the size of the step before, 50", d, logged)
	}
	if d := step(t, c, onTime); d.StepSize != 52 {
		t.Errorf("a step that passes over its plan has the size %g; want 52", d.StepSize)
	}
}

func TestAPlanFollowsTheLoopsOwnRateUpToTheLimits(t *testing.T) {
	c := planning(t, plugin("limit", chain.Limit, stepOf(3)), plugin("double", chain.StepScheduler, func(in *chain.Input, out *chain.Output) {
		out.StepSize, out.Outlook = chain.Known(2*in.Observation.OwnStepSize.Or(0)), chain.Outlook{FollowsOwn: true, ShrinkAbove: 1}
	}))
	for _, pair := range [][2]float64{{0.1, 0.2}, {1.25, 2.5}, {4, 3}} {
		o := late
		o.OwnStepSize = chain.Known(pair[0])
		if d := step(t, c, o); d.StepSize != pair[1] || d.WantedStepSize != 2*pair[0] {
			t.Errorf("at an own rate of %g the decision is %+v; want the size %g", pair[0], d, pair[1])
		}
	}
}

func TestAnOutlierShrinksOnlyItsOwnStep(t *testing.T) {
	c := planning(t, plugin("shrinking", chain.StepScheduler, func(in *chain.Input, out *chain.Output) {
		out.StepSize, out.Outlook.ShrinkAbove = chain.Known(min(1, 4/in.Observation.GradNormSq)), 4
	}))
	for _, pair := range [][2]float64{{16, 0.25}, {8, 0.5}, {2, 1}} {
		o := late
		o.GradNormSq = pair[0]
		if d := step(t, c, o); d.StepSize != pair[1] {
			t.Errorf("at ‖g‖² = %g the step is %g; want %g", pair[0], d.StepSize, pair[1])
		}
	}
}

func TestAPlanNeedsEveryScreensBounds(t *testing.T) {
	bounded := func() *fake {
		return plugin("bounded", chain.Screen, func(_ *chain.Input, out *chain.Output) { out.Outlook.MaxLoss = chain.Known(5) })
	}
	if plan, ok := planning(t, bounded(), plugin("silent", chain.Screen, nil)).Plan(); ok {
		t.Errorf("a screen could not skip a step under the plan %+v", plan)
	}
	for loss, skips := range map[float64]bool{5: false, 6: true, math.Inf(-1): true} {
		c, o := planning(t, bounded()), late
		o.Loss = loss
		d := step(t, c, o)
		if _, ok := c.Plan(); d.Skip != skips || ok == skips {
			t.Errorf("at a loss of %g the decision is %+v, and that the next step has a plan is %t", loss, d, ok)
		}
	}
}

func TestWhatALateStepAsksForIsPutOffAcrossASave(t *testing.T) {
	for name, test := range map[string]struct {
		role   chain.Role
		ask    chain.Output
		isDone func(chain.Decision) bool
	}{
		"probe":   {chain.Monitor, chain.Output{Measure: chain.MeasureProbe}, func(d chain.Decision) bool { return d.Measure.Has(chain.MeasureProbe) }},
		"batch":   {chain.BatchScheduler, chain.Output{BatchSize: 16}, func(d chain.Decision) bool { return d.BatchSize == 16 }},
		"keep":    {chain.Supervisor, chain.Output{Keep: true}, func(d chain.Decision) bool { return d.Keep }},
		"go back": {chain.Supervisor, chain.Output{GoBack: true}, func(d chain.Decision) bool { return d.GoBack && d.Skip }},
	} {
		once := func() *fake {
			return plugin("once", test.role, func(in *chain.Input, out *chain.Output) {
				if in.Step == 50 {
					*out = test.ask
				}
			})
		}
		c := planning(t, once())
		if d := step(t, c, late); test.isDone(d) || d.Skip || d.StepSize != 0.5 {
			t.Errorf("%s: the late step's decision is %+v", name, d)
		}
		resumed := build(t, once())
		state, err := c.Save()
		if err != nil {
			t.Fatal(err)
		}
		if err := resumed.Restore(state); err != nil {
			t.Fatal(err)
		}
		if _, ok := resumed.Plan(); ok {
			t.Errorf("%s: the next step has a plan", name)
		}
		if d := step(t, resumed, onTime); !test.isDone(d) {
			t.Errorf("%s: the next step's decision is %+v", name, d)
		}
		if d := step(t, resumed, onTime); name != "batch" && test.isDone(d) {
			t.Errorf("%s: it is asked for twice", name)
		}
	}
}

func patient(f *fake) *fake { f.spec.Patient = true; return f }

// settledOn returns a chain that has made 300 steps of o.
func settledOn(t *testing.T, o chain.Observation, plugins ...chain.Plugin) *chain.Chain {
	t.Helper()
	c := build(t, plugins...)
	for range 300 {
		step(t, c, o)
	}
	return c
}

func TestAPlanIsForSeveralStepsIfAllArePatientAndTheEndIsFar(t *testing.T) {
	for name, test := range map[string]struct {
		other *fake
		left  int64
		want  int
	}{
		"patient":      {patient(plugin("other", chain.Monitor, nil)), 1000, 8},
		"near the end": {patient(plugin("other", chain.Monitor, nil)), 200, 3},
		"impatient":    {plugin("other", chain.Monitor, nil), 1000, 1},
		"a sink":       {plugin("other", chain.Sink, nil), 1000, 8},
	} {
		o := onTime
		o.Budget = (300 + test.left) * 8
		if plan, _ := settledOn(t, o, test.other, patient(plugin("steady", chain.StepScheduler, stepOf(1)))).Plan(); plan.Steps != test.want {
			t.Errorf("%s: the plan is %+v; want %d steps", name, plan, test.want)
		}
	}
}

func TestALongPlanHoldsAndGathersWhatIsAskedOnTheWay(t *testing.T) {
	c := settledOn(t, onTime, patient(plugin("rising", chain.StepScheduler, func(in *chain.Input, out *chain.Output) {
		out.StepSize, out.Measure = chain.Known(float64(in.Step+1)), map[int64]chain.Measure{301: chain.MeasureDistance, 303: chain.MeasureProbe}[in.Step]
	})))
	for i := range 8 {
		want := map[int]chain.Measure{7: chain.MeasureDistance | chain.MeasureMetric}[i]
		if d := step(t, c, late); d.StepSize != 300 || d.Measure != want {
			t.Errorf("late step %d is %+v; want the size 300 and the measurements %v", i, d, want.Names())
		}
	}
	if _, ok := c.Plan(); ok || step(t, c, onTime).Measure != chain.MeasureProbe {
		t.Error("the step after the plan does not wait and start the probe")
	}
}

func TestASkipEndsALongPlanAndLosesNoRequest(t *testing.T) {
	c := settledOn(t, onTime, patient(plugin("once", chain.Monitor, func(in *chain.Input, out *chain.Output) {
		out.Measure = map[int64]chain.Measure{300: chain.MeasureProbe}[in.Step]
	})))
	bad := late
	bad.Loss = math.NaN()
	step(t, c, late)
	step(t, c, bad)
	if _, ok := c.Plan(); ok || step(t, c, onTime).Measure != chain.MeasureProbe {
		t.Error("the step after the skip does not wait and start the probe")
	}
}

func TestASurpriseStopsPlansForLongerTheLargerItIs(t *testing.T) {
	for fall, want := range map[float64]int{1.05: 0, 1.125: 62, 1.625: 312, 100: 1250} {
		c := settledOn(t, onTime, plugin("dipping", chain.StepScheduler, func(in *chain.Input, out *chain.Output) {
			out.StepSize = chain.Known(1 / max(1, map[int64]float64{300: fall}[in.Step]))
		}))
		waited := -1
		for ok := false; !ok; waited++ {
			step(t, c, onTime)
			_, ok = c.Plan()
		}
		if waited != want {
			t.Errorf("after a step %g times too large, %d had no plan; want %d", fall, waited, want)
		}
	}
}

func TestAShortBatchLeavesNoPlanForTheFullOnes(t *testing.T) {
	c := settledOn(t, onTime, plugin("by size", chain.StepScheduler, func(in *chain.Input, out *chain.Output) {
		out.StepSize = chain.Known(float64(in.Observation.BatchSize))
	}))
	short := onTime
	short.BatchSize = 1
	step(t, c, short)
	if plan, ok := c.Plan(); ok {
		t.Errorf("the plan after a short batch is %+v", plan)
	}
	step(t, c, onTime)
	step(t, c, onTime)
	if plan, _ := c.Plan(); plan.StepSize != 8 || plan.BatchSize != 8 {
		t.Errorf("two full batches later the plan is %+v", plan)
	}
}
