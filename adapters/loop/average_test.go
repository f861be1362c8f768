package loop_test

import (
	"slices"
	"strings"
	"testing"
)

func averaging(t *testing.T, budget int64) *trainer {
	return newTrainer(t, options{Averages: true, Budget: budget})
}

func (tr *trainer) averagedSteps(t *testing.T, steps int) {
	t.Helper()
	for range steps {
		loss, grad, _ := tr.Draw(16).Gradients(tr.X)
		_, d, err := tr.tuner.Step(report{Loss: loss, Weights: tr.X, Grad: grad, BatchSize: 16})
		must(t, err)
		for j := range tr.X {
			tr.X[j] -= d.StepSize * grad[j]
		}
		must(t, tr.tuner.Average(tr.X))
	}
}

func TestAveragedWeightsAreBetterWhereverARunStops(t *testing.T) {
	var excess [2]float64
	for i, tr := range []*trainer{newTrainer(t, options{}), averaging(t, 0)} {
		tr.averagedSteps(t, 500)
		for range 20 {
			tr.averagedSteps(t, 50)
			loss, _ := tr.Exact()
			excess[i] += loss - tr.FStar()
		}
	}
	if !(excess[1] < excess[0]/1.5) {
		t.Errorf("the excess loss is %g with averaging and %g without", excess[1], excess[0])
	}
}

func TestTheAverageIsSaved(t *testing.T) {
	unbroken, resumed := averaging(t, 16*200), averaging(t, 16*200)
	unbroken.averagedSteps(t, 200)
	resumed.averagedSteps(t, 100)
	state, err := resumed.tuner.Save()
	must(t, err)
	resumed.tuner = averaging(t, 16*200).tuner
	must(t, resumed.tuner.Restore(state))
	resumed.averagedSteps(t, 100)
	if !slices.Equal(resumed.X, unbroken.X) || !unbroken.steps[100].Decision.Average.IsSet() {
		t.Errorf("the resumed run ends at %v, and the unbroken one at %v", resumed.X, unbroken.X)
	}
}

func TestAnUpdateThatIsNotAveragedIsAnError(t *testing.T) {
	tr := averaging(t, 0)
	tr.averagedSteps(t, 50)
	loss, grad, _ := tr.Draw(16).Gradients(tr.X)
	r := report{Loss: loss, Weights: tr.X, Grad: grad, BatchSize: 16}
	_, _, err := tr.tuner.Step(r)
	must(t, err)
	if _, _, err = tr.tuner.Step(r); err == nil || !strings.Contains(err.Error(), "Average") {
		t.Errorf("the next step gave %v", err)
	}
	if tr.tuner.Average(tr.X[1:]) == nil {
		t.Error("too few weights were averaged")
	}
	must(t, tr.tuner.Average(tr.X))
	tr.averagedSteps(t, 1)
}
