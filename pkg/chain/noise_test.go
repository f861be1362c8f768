package chain_test

import (
	"math"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

// Every ordered draw from a small population of one-dimensional gradients gives the estimators' exact means.
func TestNoiseEstimatesAreUnbiased(t *testing.T) {
	population := []float64{-3, 0.5, 1, 2, 4.5, 7}
	const n, mean = 6, 2.0
	for _, replace := range []bool{true, false} {
		var draws, variance float64
		var sums [2]chain.NoiseSample
		for code := range n * n * n * n * n * n {
			var g [6]float64
			used, distinct := 0, true
			for i := range g {
				g[i], distinct, used = population[code%n], distinct && used&(1<<(code%n)) == 0, used|1<<(code%n)
				code /= n
			}
			if !replace && !distinct {
				continue
			}
			first, second := (g[0]+g[1]+g[2])/3, (g[3]+g[4]+g[5])/3
			o := chain.Observation{BatchSize: 3, GradNormSq: first * first}
			if !replace {
				o.Population = n
			}
			parts, probe := o, o
			// Parts of two samples and of one.
			parts.Parts, parts.PartNormSq = 2, chain.Known(((g[0]+g[1])*(g[0]+g[1])/2+g[2]*g[2])/3)
			probe.Probe = chain.Probe{StepNormSq: 1, Cross: chain.Known(first * second), DifferenceSq: chain.Known((first - second) * (first - second))}
			c := build(t)
			for i, o := range []chain.Observation{parts, probe} {
				step(t, c, o)
				sums[i].FullGradNormSq += c.Last().Noise.FullGradNormSq
				sums[i].Noise += c.Last().Noise.Noise
			}
			draws, variance = draws+1, variance+(first-mean)*(first-mean)
		}
		for i, sum := range sums {
			if math.Abs(sum.FullGradNormSq/draws-mean*mean) > 1e-9 || math.Abs(sum.Noise-3*variance)/draws > 1e-9 {
				t.Errorf("replacement %v, source %d: G %g, noise %g; want %g, %g",
					replace, i, sum.FullGradNormSq/draws, sum.Noise/draws, mean*mean, 3*variance/draws)
			}
		}
	}
}
