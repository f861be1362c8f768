package spike_test

import (
	"math"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/plugins/internal/plugintest"
	"github.com/estune/estune/plugins/spike"
)

func norm(x float64) chain.Observation { return chain.Observation{Loss: 6, GradNormSq: x * x} }
func loss(x float64) chain.Observation { return chain.Observation{Loss: x, GradNormSq: 1} }

// settled has seen gradient norms of up to 2 and losses from 5 to 7, each long ago.
func settled(t *testing.T, factor float64) *plugintest.Rig {
	r := plugintest.New(t, plugintest.Must(spike.New(spike.Settings{Factor: factor})))
	for _, o := range []chain.Observation{norm(2), loss(7), loss(5)} {
		r.Step(o)
	}
	r.Repeat(200, norm(1e-3))
	return r
}

// verdicts has an S for each step that is skipped, and a dot for each other.
func verdicts(r *plugintest.Rig, steps ...chain.Observation) (marks string) {
	for _, o := range steps {
		marks += map[bool]string{false: ".", true: "S"}[r.Step(o).Skip]
	}
	return marks
}

func TestWhatIsASpike(t *testing.T) {
	type steps = []chain.Observation
	usual, large, absurd := norm(1), norm(5900), norm(6100)
	for name, c := range map[string]struct {
		factor float64
		steps  steps
		want   string
		shifts int
	}{
		"a norm under 100 times the largest": {0, steps{norm(199), norm(19000)}, "..", 0},
		"a norm over that":                   {0, steps{norm(201)}, "S", 0},
		"another factor":                     {10, steps{norm(21)}, "S", 0},
		"a loss under 100 ranges above":      {0, steps{loss(206.9)}, ".", 0},
		"a loss over that":                   {0, steps{loss(207.1)}, "S", 0},
		"a loss far below":                   {0, steps{loss(-1e6)}, ".", 0},
		"a spike that recurs is data":        {0, steps{large, usual, large, large, large, large}, "S.....", 0},
		"but is no yardstick":                {0, steps{large, large, absurd}, "S.S", 0},
		"the worse of the two counts":        {0, steps{large, {Loss: 300, GradNormSq: absurd.GradNormSq}}, "SS", 0},
		"an absurd one is never data":        {0, steps{absurd, usual, absurd, usual, large}, "S.S.S", 0},
		"three in a row are the new level":   {0, steps{absurd, absurd, absurd, absurd, usual, absurd}, "SSS...", 1},
		"as for the loss":                    {0, steps{loss(1e6), loss(1e6), loss(1e6), loss(1e6), loss(1e6)}, "SSS..", 1},
		"a usual step ends a row":            {0, steps{absurd, absurd, absurd, usual, absurd}, "SSS.S", 0},
		"as does one that recurs":            {0, steps{large, absurd, absurd, large, absurd}, "SSS.S", 0},
	} {
		r := settled(t, c.factor)
		if got := verdicts(r, c.steps...); got != c.want || r.Events["shift"] != c.shifts {
			t.Errorf("%s: got %s with the events %v, want %s", name, got, r.Events, c.want)
		}
	}
}

func TestNothingIsASpikeWithoutAYardstick(t *testing.T) {
	for name, c := range map[string]struct {
		before     int
		usual, odd chain.Observation
		want       string
	}{
		"nine steps":      {9, norm(1), norm(1e6), "."},
		"ten":             {10, norm(1), norm(1e6), "S"},
		"no gradient yet": {50, norm(0), norm(1e6), "."},
		"a constant loss": {50, loss(1), loss(1e6), "."},
	} {
		r := plugintest.New(t, plugintest.Must(spike.New(spike.Settings{})))
		if r.Repeat(c.before, c.usual); verdicts(r, c.odd) != c.want {
			t.Errorf("%s: the verdict is not %q", name, c.want)
		}
	}
}

func TestTheYardstickGoesBackWithTheWeights(t *testing.T) {
	r := settled(t, 0)
	r.Keep(norm(1))
	r.GoBack(norm(199))
	if verdicts(r, norm(201)) != "S" {
		t.Error("a gradient of weights that the run has left still counts")
	}
}

func TestAFactorMustBeAboveOne(t *testing.T) {
	for _, factor := range []float64{1, -5, math.NaN()} {
		if _, err := spike.New(spike.Settings{Factor: factor}); err == nil {
			t.Errorf("%g was accepted", factor)
		}
	}
}

func TestThePlanSkipsWhatTheScreenWould(t *testing.T) {
	for _, hasSkipped := range []bool{false, true} {
		for _, o := range []chain.Observation{norm(199), norm(201), norm(5900), norm(6100), loss(206), loss(208), loss(6000), loss(6010), loss(-1e9)} {
			r := settled(t, 0)
			if hasSkipped {
				r.Step(norm(300))
			}
			usual := norm(1)
			usual.OwnStepSize = chain.Known(1)
			for range 50 {
				r.Step(usual)
			}
			if plan, ok := r.Plan(); !ok || plan.Skips(o.Loss, o.GradNormSq) != r.Step(o).Skip {
				t.Errorf("the plan %+v and the screen differ on a loss of %g at ‖g‖² = %g", plan, o.Loss, o.GradNormSq)
			}
		}
	}
}
