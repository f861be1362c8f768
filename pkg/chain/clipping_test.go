package chain_test

import (
	"math"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

// onParabola is a step at x = 1 on f = 2x², after an update of −0.5, by a loop that multiplies its gradient by clipping.
// The batch's two samples have the gradients 3 and 5.
func onParabola(clipping float64) chain.Observation {
	return chain.Observation{
		Loss: 2, BatchSize: 2, GradNormSq: 16 * clipping * clipping, Parts: 2, PartNormSq: chain.Known(17),
		Probe: chain.Probe{Curvature: 1, StepNormSq: 0.25}, Raw: chain.Raw{Clipping: clipping},
	}
}

// capOf is 2/L, as the plugins would find it.
func capOf(c *chain.Chain) float64 {
	o := &c.Last().Observation
	return o.Optimizer.StabilityLimit() * o.Probe.StepNormSq / o.Probe.Curvature
}

// The update x ← x − η·c·4x is stable for η < 2/(4c), and no factor changes the ratio of noise to signal.
func TestSteadyClippingRaisesTheCapAndLeavesTheNoiseScale(t *testing.T) {
	for _, factor := range []float64{1, 0.5, 1e-3, 4} {
		c := build(t)
		var log []chain.Input
		for k := range 20 {
			step(t, c, onParabola(factor))
			log = append(log, *c.Last())
			noise := c.Last().Noise
			if math.Abs(capOf(c)*factor/0.5-1) > 1e-9 || math.Abs(noise.Noise/noise.FullGradNormSq-2.0/15) > 1e-9 {
				t.Fatalf("factor %g, step %d: the cap is %g, and the noise %+v", factor, k, capOf(c), noise)
			}
		}
		replay := build(t)
		if checkReplay(t, "clipping", replay, log); capOf(replay) != capOf(c) {
			t.Errorf("factor %g: the cap is %g, and in a replay %g", factor, capOf(c), capOf(replay))
		}
	}
}

func TestTheUsualClippingOutlastsAResumeAndThenFades(t *testing.T) {
	c := build(t)
	for range 20 {
		step(t, c, onParabola(0.1))
	}
	c = resume(t, c, build(t))
	if step(t, c, onParabola(1)); capOf(c) < 2.5 || capOf(c) >= 5 {
		t.Errorf("one step with no clipping takes the cap from 5 to %g", capOf(c))
	}
	for range 200 {
		step(t, c, onParabola(1))
	}
	if capOf(c) != 0.5 || c.Last().Observation.Optimizer.Preconditioned {
		t.Errorf("long after the clipping, the cap is %g for %+v", capOf(c), c.Last().Observation.Optimizer)
	}
}

func TestANegativeClippingFactorIsRefused(t *testing.T) {
	if _, err := build(t).Step(new(onParabola(-1))); err == nil {
		t.Error("it was accepted")
	}
}
