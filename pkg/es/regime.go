package es

import "github.com/estune/estune/pkg/signals"

var regimes = [terms]string{signals.RegimeSuboptimality, signals.RegimeGeometry, signals.RegimeBaseline}

// noise splits a gradient's noise into the model's terms: 2Aδ, (B−1)·G and C.
func (c Constants) noise(gap, fullGradNormSq float64) vector {
	return vector{2 * c.A * max(0, gap), max(0, c.B-1) * max(0, fullGradNormSq), c.C}
}

// Regime names the term that holds most of the noise at a loss and a G. A term takes over when it is over half of
// the noise and even its lower limit is over a third. The current one stays while it is the largest and its lower
// limit is over a tenth.
func (f Fit) Regime(loss, fullGradNormSq float64, current string) string {
	best, low := f.Best.noise(loss-f.FStar, fullGradNormSq), f.Low.noise(loss-f.FStar, fullGradNormSq)
	total := best[0] + best[1] + best[2]
	for j, name := range regimes {
		if best[j] > total/2 && low[j] > total/3 {
			return name
		}
	}
	for j, name := range regimes {
		if name == current && best[j] >= max(best[0], best[1], best[2]) && low[j] > total/10 {
			return name
		}
	}
	return signals.RegimeUndetermined
}
