package es

import "github.com/estune/estune/pkg/signals"

var regimes = [terms]string{signals.RegimeSuboptimality, signals.RegimeGeometry, signals.RegimeBaseline}

// noise splits a gradient's noise into the model's terms: 2Aδ, (B−1)·G and C.
func (c Constants) noise(gap, fullGradNormSq float64) vector {
	return vector{2 * c.A * max(0, gap), max(0, c.B-1) * max(0, fullGradNormSq), c.C}
}

// Regime names the term that holds most of the noise at a loss and a G. A term takes over when it is over half of
// the noise, and either its lower limit is over a third or it is above the upper limits of the others. The current one
// stays while it is the largest, and either its lower limit is over a tenth or it is above half of those upper limits.
func (f Fit) Regime(loss, fullGradNormSq float64, current string) string {
	gap := loss - f.FStar
	best, low, high := f.Best.noise(gap, fullGradNormSq), f.Low.noise(gap, fullGradNormSq), f.High.noise(gap, fullGradNormSq)
	total := best[0] + best[1] + best[2]
	rival := func(j int) float64 { return max(high[(j+1)%terms], high[(j+2)%terms]) }
	for j, name := range regimes {
		if best[j] > total/2 && (low[j] > total/3 || best[j] > rival(j)) {
			return name
		}
	}
	for j, name := range regimes {
		if name == current && best[j] >= max(best[0], best[1], best[2]) && (low[j] > total/10 || best[j] > rival(j)/2) {
			return name
		}
	}
	return signals.RegimeUndetermined
}
