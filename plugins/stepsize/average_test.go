package stepsize_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/internal/plugintest"
	"github.com/estune/estune/plugins/stepsize"
)

func travelling(t *testing.T, s stepsize.Settings, own bool) *plugintest.Rig {
	r := newRig(t, s, own)
	r.Given = plugintest.Signals{signals.AutoStep: 0.01, signals.WarmUp: 1, signals.Decay: 1, signals.Travel: 0.31}
	return r
}

func TestWhichRunsAreAveraged(t *testing.T) {
	able := chain.Observation{CanAverage: true, Budget: 8000, OwnStepSize: chain.Known(1)}
	for name, c := range map[string]struct {
		settings      stepsize.Settings
		own           bool
		change        func(*chain.Observation)
		travel, decay float64
		want          bool
	}{
		"one that travels":       {travel: 0.31, decay: 1, want: true},
		"one that stays near":    {travel: 0.29, decay: 1},
		"one in its final decay": {travel: 1, decay: 0.9},
		"one of unknown length":  {change: func(o *chain.Observation) { o.Budget = 0 }, travel: 1, decay: 0.9, want: true},
		"a loop that cannot":     {change: func(o *chain.Observation) { o.CanAverage = false }, travel: 1, decay: 1},
		"the loop's own step":    {own: true, travel: 1, decay: 1},
		"a named schedule":       {settings: stepsize.Settings{Schedule: schedule.Cosine}, travel: 1, decay: 1},
		"the setting":            {settings: stepsize.Settings{NoAverage: true}, travel: 1, decay: 1},
	} {
		r, o := travelling(t, c.settings, c.own), able
		if r.Given[signals.Travel], r.Given[signals.Decay] = c.travel, c.decay; c.change != nil {
			c.change(&o)
		}
		first := r.Step(o)
		r.Given[signals.Travel] = 0
		if later := r.Step(o); first.Average.IsSet() != c.want || later.Average.IsSet() != c.want {
			t.Errorf("%s: the averages are %v and %v", name, first.Average, later.Average)
		}
	}
}

// The reference has the paper's three sequences. From step 10,000 the weights' share of z is 0.05.
func TestTheUpdateIsScheduleFree(t *testing.T) {
	r, random := travelling(t, stepsize.Settings{}, false), rand.New(rand.NewPCG(1, 2))
	o := chain.Observation{CanAverage: true, Budget: 8 * 12_000, Optimizer: chain.Optimizer{Momentum: 0.9}}
	r.Repeat(10_000, o)
	x, z, weight, lead := 1.0, 1.0, 1.0, 0.0
	for k := 10_000; k < 11_950; k++ {
		noise, d := random.NormFloat64(), r.Step(o)
		update := -d.StepSize * (weight + noise)
		weight, lead = weight+d.Average.Push*lead+update, (1-d.Average.Fade)*(lead+update)

		z -= 2.5 * 0.01 * 10 * (0.95*x + 0.05*z + noise)
		x += 1.75 / (float64(k) + 1.75) * (z - x)
		if math.Abs(weight-(0.95*x+0.05*z)) > 2e-3 {
			t.Fatalf("at step %d the weight is %g, want %g", k, weight, 0.95*x+0.05*z)
		}
	}
	d := r.Step(o)
	plugintest.Near(t, "the landing", d.Average.Push*lead, x-weight, 0.1)
	plugintest.Near(t, "the step after it", d.StepSize, 0.05*2.5*0.05*0.01*10, 1e-12)
}

func TestTheAveragedUpdateDivergesOnlyJustAbovePlainSGDsLimit(t *testing.T) {
	for step, diverges := range map[float64]bool{0.01: false, 1: false, 1.99: false, 2.2: true} {
		r, weight, lead := travelling(t, stepsize.Settings{}, false), 1.0, 0.0
		for range 3000 {
			a := r.Step(chain.Observation{CanAverage: true}).Average
			weight, lead = weight+a.Push*lead-step*weight, (1-a.Fade)*(lead-step*weight)
		}
		if math.Abs(weight) < 0.01 == diverges {
			t.Errorf("at a step of %g/L the weight ends at %g", step, weight)
		}
	}
}
