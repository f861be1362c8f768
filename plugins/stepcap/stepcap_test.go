package stepcap_test

import (
	"math"
	"slices"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/internal/plugintest"
	"github.com/estune/estune/plugins/stepcap"
)

// distanceAfterTraining iterates the optimizer on ½Σhᵢxᵢ² from x = (1, 1), with the fixed preconditioner p.
func distanceAfterTraining(o chain.Optimizer, h, p [2]float64, stepSize float64) float64 {
	x, m := [2]float64{1, 1}, [2]float64{}
	for k := 0; k < 5000 && math.Hypot(x[0], x[1]) < 1e9; k++ {
		for i := range x {
			g := h[i] * x[i]
			m[i] = o.Momentum*m[i] + (1-o.Dampening)*g
			direction := m[i]
			if o.Nesterov {
				direction = g + o.Momentum*m[i]
			}
			x[i] -= stepSize * direction / p[i]
		}
	}
	return math.Hypot(x[0], x[1])
}

func TestTheCapIsWhereTheOptimizerTurnsUnstable(t *testing.T) {
	h := [2]float64{8, 3}
	for name, c := range map[string]struct {
		optimizer chain.Optimizer
		p         [2]float64
	}{
		"SGD":        {chain.Optimizer{}, [2]float64{1, 1}},
		"heavy ball": {chain.Optimizer{Momentum: 0.9}, [2]float64{1, 1}},
		"Nesterov":   {chain.Optimizer{Momentum: 0.9, Nesterov: true}, [2]float64{1, 1}},
		"Adam":       {chain.Optimizer{Momentum: 0.9, Dampening: 0.9, Preconditioned: true}, [2]float64{0.4, 0.05}},
	} {
		r := plugintest.New(t, stepcap.New(true))
		r.Given[signals.L] = max(h[0]/c.p[0], h[1]/c.p[1])
		d := r.Step(chain.Observation{Optimizer: c.optimizer, OwnStepSize: chain.Known(1e6)})
		limit := r.Number(signals.StepCap)
		under, over := distanceAfterTraining(c.optimizer, h, c.p, 0.99*limit), distanceAfterTraining(c.optimizer, h, c.p, 1.01*limit)
		if !(under < 1e-9 && over > 1e9) {
			t.Errorf("%s: it ends at %g just under the cap of %g, and at %g just over it", name, under, limit, over)
		}
		plugintest.Near(t, name+"'s step", d.StepSize, 0.99*limit, 1e-12)
	}
}

func TestWhatTheCapDoesToAStep(t *testing.T) {
	for name, c := range map[string]struct {
		given            plugintest.Signals
		enforce          bool
		own, step, limit float64
	}{
		"a step under it":   {plugintest.Signals{signals.L: 4}, true, 0.4, 0.4, 0.5},
		"B lowers it":       {plugintest.Signals{signals.L: 4, signals.B: 5}, true, 9, 0.099, 0.1},
		"B never raises it": {plugintest.Signals{signals.L: 4, signals.B: 0.1}, true, 9, 0.495, 0.5},
		"only reported":     {plugintest.Signals{signals.L: 4}, false, 9, 9, 0.5},
		"hardly any L":      {plugintest.Signals{signals.L: 1e-320}, true, 9, 9, chain.MaxMagnitude},
	} {
		r := plugintest.New(t, stepcap.New(c.enforce))
		r.Given = c.given
		o := chain.Observation{OwnStepSize: chain.Known(c.own)}
		plugintest.Near(t, name+", the step", r.Step(o).StepSize, c.step, 1e-12)
		plugintest.Near(t, name+", the cap", r.Number(signals.StepCap), c.limit, 1e-12)
		clear(r.Given)
		if d := r.Step(o); d.Limited() || !math.IsNaN(r.Number(signals.StepCap)) {
			t.Errorf("%s: with L unknown again, the step is %+v and the cap %g", name, d, r.Number(signals.StepCap))
		}
	}
}

func TestARiskyStepIsProbed(t *testing.T) {
	for name, c := range map[string]struct {
		first, later float64
		want         []int
	}{
		"under half of the cap": {0.49, 0.49, []int{0}},
		"over half of it":       {0.51, 0.51, []int{0, 10, 20}},
		"far over it":           {5, 50, []int{0, 10, 20}},
		"nearly doubled":        {0.2, 0.39, []int{0}},
		"more than doubled":     {0.2, 0.41, []int{0, 5}},
		"far under the cap":     {0.01, 0.09, nil},
	} {
		r, own := plugintest.New(t, stepcap.New(true)), c.first
		r.Given[signals.L] = 2
		var got []int
		for k := range 25 {
			if k == 5 {
				own = c.later
			}
			if r.Step(chain.Observation{OwnStepSize: chain.Known(own)}).Measure.Has(chain.MeasureProbe) {
				got = append(got, k)
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: probes were asked for at %v, want %v", name, got, c.want)
		}
	}
}
