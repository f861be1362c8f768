package recipe_test

import (
	"math"
	"slices"
	"testing"

	"gonum.org/v1/gonum/floats"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/signals"
)

// experiment trains the known-answer problem under a chain.
type experiment struct {
	options recipe.Options
	// budget is in batches of 8.
	budget int64
	// scale multiplies the loss, and offset is added to it.
	scale, offset float64
	edit          func(step int, o *chain.Observation)
	// outliers multiplies every hundredth gradient by 30, which is too little for the step to be skipped.
	outliers bool
}

type outcome struct {
	decisions []chain.Decision
	events    []chain.Event
	// gap is (f − f*)/f* at the end, and worstGap its peak in the run's second half.
	gap, worstGap float64
}

func (e experiment) run(t *testing.T) outcome {
	t.Helper()
	c, err := recipe.New(e.options)
	if err != nil {
		t.Fatal(err)
	}
	c.Warnings = nil
	problem, scale := estest.New(1), max(e.scale, 1)
	start := slices.Clone(problem.X)
	var result outcome
	for size := 8; c.Samples() < 8*e.budget; {
		o, grad := problem.Observe(size, c.Measure())
		var distanceSq, normSq float64
		for i, x := range problem.X {
			distanceSq, normSq = distanceSq+(x-start[i])*(x-start[i]), normSq+x*x
		}
		o.DistanceSq, o.WeightNormSq, o.Budget = chain.Known(distanceSq), chain.Known(normSq), 8*e.budget
		o.Loss, o.Probe.Curvature = scale*o.Loss+e.offset, scale*o.Probe.Curvature
		o.GradNormSq *= scale * scale
		for _, v := range []*chain.Value{&o.PartNormSq, &o.Probe.Cross, &o.Probe.DifferenceSq} {
			if x, ok := v.Get(); ok {
				*v = chain.Known(x * scale * scale)
			}
		}
		if e.outliers && len(result.decisions)%100 == 50 {
			floats.Scale(30, grad)
			o.GradNormSq *= 30 * 30
		}
		if e.edit != nil {
			e.edit(len(result.decisions), &o)
		}
		d, err := c.Step(&o)
		if err != nil || c.Err() != nil {
			t.Fatal(err, c.Err())
		}
		if limit, ok := c.Last().Signals.Number(signals.StepCap).Get(); ok && e.options.Mode != recipe.Monitor && d.StepSize >= limit {
			t.Fatalf("the step %g is not under its cap %g", d.StepSize, limit)
		}
		problem.Update(d.StepSize*scale, grad)
		result.decisions, result.events, size = append(result.decisions, d), append(result.events, c.Last().Events...), d.BatchSize
		loss, _ := problem.Exact()
		if result.gap = (loss - problem.FStar()) / problem.FStar(); c.Samples() > 4*e.budget {
			result.worstGap = max(result.worstGap, result.gap)
		}
	}
	return result
}

func (o outcome) count(name string) int {
	return len(slices.DeleteFunc(slices.Clone(o.events), func(e chain.Event) bool { return e.Name != name }))
}

func ownRate(rate float64) func(int, *chain.Observation) {
	return func(_ int, o *chain.Observation) { o.OwnStepSize = chain.Known(rate) }
}

func TestScalingOrShiftingTheLossLeavesTheTrajectory(t *testing.T) {
	want := experiment{budget: 1500}.run(t)
	if last := want.decisions[len(want.decisions)-1]; want.gap > 0.05 || last.BatchSize <= 8 {
		t.Fatalf("the run ended %g·f* above f*, at a batch of %d", want.gap, last.BatchSize)
	}
	for _, e := range []experiment{{scale: 1000}, {scale: 1, offset: 1000}, {scale: 1e6, offset: -3e7}} {
		e.budget = 1500
		got := e.run(t)
		// Training amplifies rounding errors, so the late steps are compared by their number alone.
		same := math.Abs(float64(len(got.decisions))/float64(len(want.decisions))-1) < 0.1 && slices.EqualFunc(got.decisions[:300], want.decisions[:300], func(a, b chain.Decision) bool {
			return a.BatchSize == b.BatchSize && a.Measure == b.Measure && math.Abs(a.StepSize*e.scale/b.StepSize-1) < 1e-6
		})
		if !same {
			t.Errorf("scale %g and offset %g changed the decisions", e.scale, e.offset)
		}
	}
}

func TestTheGuardSavesARunFromAnyRate(t *testing.T) {
	for _, rate := range []float64{10, 1e3, 1e9} {
		got := experiment{options: recipe.Options{Mode: recipe.Guard}, budget: 1000, edit: ownRate(rate)}.run(t)
		if got.gap > 0.05 || got.decisions[500].StepRule != "guard" {
			t.Errorf("rate %g: ended %g·f* above f*; step 500 was %+v", rate, got.gap, got.decisions[500])
		}
	}
}

func TestNoGrowthWhileTheGradientIsMostlySignal(t *testing.T) {
	got := experiment{budget: 1000, edit: func(_ int, o *chain.Observation) {
		o.Parts, o.PartNormSq = o.BatchSize, chain.Known(1.5*o.GradNormSq)
	}}.run(t)
	if len(got.decisions) != 1000 {
		t.Errorf("%d updates, want 1000", len(got.decisions))
	}
}

func TestOneFaultIsSkippedAndLeavesNoTrace(t *testing.T) {
	for name, fault := range map[string]func(*chain.Observation){
		"NaN":           func(o *chain.Observation) { o.Loss = math.NaN() },
		"huge gradient": func(o *chain.Observation) { o.GradNormSq *= 1e12 },
		"loss spike":    func(o *chain.Observation) { o.Loss += 1e6 },
	} {
		got := experiment{budget: 1000, edit: func(step int, o *chain.Observation) {
			if o.FixedBatch = true; step == 300 {
				fault(o)
			}
		}}.run(t)
		if ratio := got.decisions[320].StepSize / got.decisions[299].StepSize; !got.decisions[300].Skip ||
			got.count(chain.EventSkip) != 1 || ratio < 0.2 || ratio > 5 || got.gap > 0.05 {
			t.Errorf("%s: events %v, the step changed by %g, gap %g", name, got.events, ratio, got.gap)
		}
	}
}

func TestALastingShiftIsTakenAsTheNewLevel(t *testing.T) {
	got := experiment{budget: 1500, edit: func(step int, o *chain.Observation) {
		if o.FixedBatch = true; step >= 300 {
			o.Loss += 1e6
		}
	}}.run(t)
	if got.count("shift") != 1 || len(got.decisions) != 1503 || got.gap > 0.05 {
		t.Errorf("events %v, %d steps, gap %g", got.events, len(got.decisions), got.gap)
	}
}

func TestZeroGradientsDoNotInflateTheStep(t *testing.T) {
	got := experiment{budget: 1500, edit: func(step int, o *chain.Observation) {
		if o.FixedBatch = true; step >= 200 && step < 700 {
			o.GradNormSq, o.Probe = 0, chain.Probe{}
		}
	}}.run(t)
	if ratio := got.decisions[699].StepSize / got.decisions[200].StepSize; ratio > 2 {
		t.Errorf("the step grew %g times", ratio)
	}
}

func TestOnlyTheLossAndTheNormAreEnoughToTrain(t *testing.T) {
	got := experiment{budget: 1000, edit: func(_ int, o *chain.Observation) {
		*o = chain.Observation{Loss: o.Loss, BatchSize: o.BatchSize, GradNormSq: o.GradNormSq, Budget: o.Budget}
	}}.run(t)
	// One event is about L, and one about the noise.
	if got.gap > 0.05 || got.count(chain.EventUnavailable) != 2 {
		t.Errorf("gap %g, events %v", got.gap, got.events)
	}
}

func TestAnOutlierShrinksItsOwnStep(t *testing.T) {
	e := experiment{budget: 2000, outliers: true, edit: func(_ int, o *chain.Observation) { o.FixedBatch = true }}
	with := e.run(t).worstGap
	e.options.Settings.AutoStep.Without = "spike"
	if without := e.run(t).worstGap; without < 10*with {
		t.Errorf("the loss gap peaked at %g·f*, and at %g·f* with no shrinking", with, without)
	} else {
		t.Logf("the loss gap peaked at %.2g·f*, and at %.2g·f* with no shrinking", with, without)
	}
}

// With one of two workers idle, the estimate of G is exactly 0 but for rounding, which the fit must not explain by B.
func TestAnIdleWorkerDoesNotStallTraining(t *testing.T) {
	for _, rounding := range []float64{2e-16, 2e-7} {
		got := experiment{budget: 600, edit: func(_ int, o *chain.Observation) {
			o.FixedBatch, o.Parts, o.PartNormSq = true, 2, chain.Known(2*o.GradNormSq*(1-rounding))
		}}.run(t)
		if got.gap > 0.05 {
			t.Errorf("rounding of %g: the run ended %g·f* above f*; step 300 was %+v", rounding, got.gap, got.decisions[300])
		}
	}
}
