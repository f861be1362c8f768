package loop_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"gonum.org/v1/gonum/floats"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// bowl is momentum on ½‖x − target‖², where each batch has a noisy target. Its own rate leaps at step 300.
type bowl struct {
	x, velocity []float64
	leap        float64
	withLossAt  bool
	// resumeAt moves the run to a new Tuner.
	resumeAt int
}

func (b *bowl) run(t *testing.T) (seen *recorder, loss float64) {
	settings := options{Budget: 600, Optimizer: chain.Optimizer{Momentum: 0.5}}
	// With no guard and no cap, nothing stops the leap.
	settings.Chain = recipe.Options{Mode: recipe.Guard, Builtins: []string{"progress", "autostep", "stepsize", "recovery"}}
	tu, seen := newTuner(t, settings)
	tu.Chain().Warnings = nil
	b.x, b.velocity = []float64{3, -2}, make([]float64, 2)
	random, visited := rand.New(rand.NewPCG(1, 1)), map[[4]float64]bool{}
	for k := range 600 {
		if k == b.resumeAt {
			saved, err := tu.Save()
			must(t, err)
			tu, _ = newTuner(t, settings)
			tu.Chain().Warnings = nil
			must(t, tu.Restore(saved))
		}
		target := times(0.1, noise(random, 1, 2, 0)[0])
		lossAt := func(x []float64) (float64, error) {
			return floats.Distance(x, target, 2) * floats.Distance(x, target, 2) / 2, nil
		}
		r := report{Weights: b.x, Grad: floats.SubTo(make([]float64, 2), b.x, target), BatchSize: 1, OwnStepSize: chain.Known(0.05)}
		if r.Loss, _ = lossAt(b.x); k >= 300 {
			r.OwnStepSize = chain.Known(b.leap)
		}
		if b.withLossAt {
			r.LossAt, r.State = lossAt, [][]float64{b.velocity}
		}
		before := [4]float64(slices.Concat(b.x, b.velocity))
		visited[before] = true
		grad, d, err := tu.Step(r)
		must(t, err)
		if now := [4]float64(slices.Concat(b.x, b.velocity)); !visited[now] || (now != before) != d.GoBack {
			t.Fatalf("step %d left the weights and the velocity at %v, from %v: %+v", k, now, before, d)
		}
		if !d.Skip {
			floats.AddScaledTo(b.velocity, grad, 0.5, b.velocity)
			floats.AddScaled(b.x, -d.StepSize, b.velocity)
		}
	}
	return seen, floats.Dot(b.x, b.x) / 2
}

func TestACollapseGoesBackWithTheOptimizersState(t *testing.T) {
	unbroken := bowl{leap: 10, withLossAt: true, resumeAt: -1}
	if seen, loss := unbroken.run(t); len(seen.messages(chain.EventRecovery)) != 1 || loss > 0.01 {
		t.Errorf("the loss ends at %g, after %v", loss, seen.events)
	}
	for _, at := range []int{299, 305, 307, 320} {
		resumed := bowl{leap: 10, withLossAt: true, resumeAt: at}
		if resumed.run(t); !slices.Equal(resumed.x, unbroken.x) {
			t.Errorf("resumed at %d, the weights end at %v, want %v", at, resumed.x, unbroken.x)
		}
	}
}

func TestWithoutLossAtTheWeightsAreLeftAloneAndTheUserIsTold(t *testing.T) {
	if seen, _ := (&bowl{leap: 10, resumeAt: -1}).run(t); len(seen.messages(chain.EventSetback)) != 1 {
		t.Errorf("the events are %v", seen.events)
	}
}

func TestAStateThatChangesItsShapeIsRefused(t *testing.T) {
	tu, _ := newTuner(t, options{Budget: 10})
	r := report{Weights: []float64{1}, Grad: []float64{1}, BatchSize: 1, LossAt: func([]float64) (float64, error) { return 0, nil }}
	_, _, err := tu.Step(r)
	must(t, err)
	r.State = [][]float64{{0}}
	if _, _, err := tu.Step(r); err == nil || !strings.Contains(err.Error(), "Report.State") {
		t.Errorf("got the error %v", err)
	}
}
