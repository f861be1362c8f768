package chain

import (
	"math"
	"strings"
	"testing"
)

func TestEachNumberIsUnderItsRule(t *testing.T) {
	nan := Known(math.NaN())
	for i, c := range []struct {
		given   Observation
		outcome string
	}{
		{Observation{Loss: -1, GradVariance: Known(-1), Probe: Probe{Curvature: -1, Cross: Known(-1)}}, "kept"},
		{Observation{OwnStepSize: Known(1e200), KeptLoss: nan, Probe: Probe{StepNormSq: 1}}, "kept"},
		{Observation{Probe: Probe{StepNormSq: 1, DifferenceSq: nan}}, "without its probe"},
		{Observation{Loss: 1e101}, "skipped"},
		{Observation{WeightNormSq: nan}, "skipped"},
		{Observation{Optimizer: Optimizer{AlternatingGain: math.Inf(1)}}, "skipped"},
		{Observation{DistanceSq: Known(-2)}, "distance_sq is -2; it cannot be negative"},
		{Observation{Probe: Probe{DifferenceSq: Known(-2)}}, "probe.difference_sq is -2"},
		{Observation{Budget: -3}, "budget is -3"},
		{Observation{RefusedBatch: -4}, "refused_batch is -4"},
	} {
		o, outcome := c.given, "kept"
		o.BatchSize = 1
		if err := o.Validate(); err != nil {
			outcome = err.Error()
		} else if o.sanitize(); o.NonFinite {
			outcome = "skipped"
		} else if o.Probe == (Probe{}) {
			outcome = "without its probe"
		}
		if !strings.HasPrefix(outcome, c.outcome) {
			t.Errorf("case %d: %s; want %s", i, outcome, c.outcome)
		}
	}
}
