package es

import "github.com/estune/estune/pkg/signals"

// Noise splits a gradient's noise into the model's terms: 2Aδ, (B−1)·G and C.
type Noise [terms]float64

var regimes = [terms]string{signals.RegimeSuboptimality, signals.RegimeGeometry, signals.RegimeBaseline}

// Noise returns the terms at a loss gap and a G.
func (c Constants) Noise(gap, fullGradNormSq float64) Noise {
	return Noise{2 * c.A * max(0, gap), max(0, c.B-1) * max(0, fullGradNormSq), c.C}
}

// Regime names the term that holds most of the noise, given the best estimates and the lower limits. A term takes
// over when it is over half of the noise and even its lower limit is over a third. The current one stays while it
// is the largest and its lower limit is over a tenth.
func Regime(best, low Noise, current string) string {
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
