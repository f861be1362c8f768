package schedule

import (
	"math"
	"testing"
)

func TestFactors(t *testing.T) {
	for _, c := range []struct {
		kind       Kind
		step, want float64
	}{{Constant, 3, 1}, {Harmonic, 3, 0.25}, {Polynomial, 3, 0.5}, {Cosine, 0, 1}, {Cosine, 3, 0.75}, {Cosine, 20, 0}} {
		if got := c.kind.Factor(c.step, 9, DefaultPower); math.Abs(got-c.want) > 1e-12 {
			t.Errorf("%s at step %g is %g, want %g", c.kind, c.step, got, c.want)
		}
	}
	if Kind("wavy").Validate() == nil {
		t.Error("an unknown schedule was accepted")
	}
}
