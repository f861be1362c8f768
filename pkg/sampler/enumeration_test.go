package sampler_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/sampler"
)

// The gradients of a problem with five samples.
var grads = [][]float64{{1, 2}, {-3, 1}, {0.5, 0}, {4, -1}, {2, 2.5}}

const n = 5

var (
	q = []float64{0.1, 0.3, 0.15, 0.4, 0.05}
	p = []float64{0.9, 0.05, 0.3, 0.15, 0.6}
)

func normSq(v []float64) float64 { return floats.Dot(v, v) }

func gradient(b *sampler.Batch) []float64 {
	g := make([]float64, 2)
	for j, i := range b.Indices {
		floats.AddScaled(g, b.Weights[j], grads[i])
	}
	return g
}

func fullGradient() []float64 {
	return gradient(&sampler.Batch{Indices: []int{0, 1, 2, 3, 4}, Weights: slices.Repeat([]float64{1.0 / n}, n)})
}

func sumOver(term func(i int, normSq float64) float64) (sum float64) {
	for i, g := range grads {
		sum += term(i, normSq(g))
	}
	return sum
}

// law is a sampler with the textbook probability of each batch and the textbook E‖g‖².
type law struct {
	name         string
	sampler      *sampler.Sampler
	probability  func(indices []int) float64
	secondMoment float64
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func replacementLaw(name string, s *sampler.Sampler, q []float64, tau float64) law {
	return law{name, s, func(indices []int) float64 {
		probability := 1.0
		for _, i := range indices {
			probability *= q[i]
		}
		return probability
	}, (1-1/tau)*normSq(fullGradient()) + sumOver(func(i int, m float64) float64 { return m / (tau * n * n * q[i]) })}
}

func independentLaw(name string, s *sampler.Sampler, p []float64) law {
	return law{name, s, func(indices []int) float64 {
		probability := 1.0
		for i := range p {
			if slices.Contains(indices, i) {
				probability *= p[i]
			} else {
				probability *= 1 - p[i]
			}
		}
		return probability
	}, normSq(fullGradient()) + sumOver(func(i int, m float64) float64 { return m * (1 - p[i]) / (n * n * p[i]) })}
}

func laws() []law {
	const tau = 2.0
	orderedPair := func([]int) float64 { return 1.0 / (n * (n - 1)) }
	nice := n*(tau-1)/(tau*(n-1))*normSq(fullGradient()) + sumOver(func(_ int, m float64) float64 { return m * (n - tau) / (tau * (n - 1) * n) })
	doubled := must(sampler.NewIndependent(p, 1))
	_ = doubled.SetBatchSize(4)
	return []law{
		{"normal", must(sampler.New(sampler.Normal, n, tau, 1)), orderedPair, nice},
		{"tau-nice", must(sampler.New(sampler.TauNice, n, tau, 1)), orderedPair, nice},
		replacementLaw("replacement", must(sampler.New(sampler.Replacement, n, tau, 1)), slices.Repeat([]float64{1.0 / n}, n), tau),
		replacementLaw("importance", must(sampler.NewImportance(floats.ScaleTo(make([]float64, n), 7, q), tau, 1)), q, tau),
		independentLaw("independent", must(sampler.New(sampler.Independent, n, tau, 1)), slices.Repeat([]float64{tau / n}, n)),
		independentLaw("independent with p", must(sampler.NewIndependent(p, 1)), p),
		independentLaw("independent with p doubled", doubled, []float64{1, 0.1, 0.6, 0.3, 1}),
	}
}

// withinEpoch moves a Normal sampler on until the next samples all come from one epoch.
func withinEpoch(s *sampler.Sampler, samples, population int64) {
	if state := s.State(); state.Kind == sampler.Normal && state.Samples%population+samples > population {
		state.Samples += population - state.Samples%population
		_ = s.Restore(state)
	}
}

func TestEveryBatchEnumerated(t *testing.T) {
	const draws = 100_000
	for _, law := range laws() {
		batches, counts := map[string]*sampler.Batch{}, map[string]float64{}
		for range draws {
			b := new(sampler.Batch)
			withinEpoch(law.sampler, 2, n)
			law.sampler.Draw(b)
			key := fmt.Sprint(b.Indices)
			batches[key] = b
			counts[key]++
		}
		var total, second, variance float64
		mean := make([]float64, 2)
		for key, b := range batches {
			probability, g := law.probability(b.Indices), gradient(b)
			if expected := draws * probability; math.Abs(counts[key]-expected) > 4.5*math.Sqrt(expected) {
				t.Errorf("%s drew %s %g times, and should about %g", law.name, key, counts[key], expected)
			}
			var norms []float64
			for _, i := range b.Indices {
				norms = append(norms, normSq(grads[i]))
			}
			total += probability
			floats.AddScaled(mean, probability, g)
			second += probability * normSq(g)
			variance += probability * b.Variance(normSq(g), norms).Or(math.NaN())
		}
		got := []float64{total, mean[0], mean[1], second, variance}
		want := slices.Concat([]float64{1}, fullGradient(), []float64{law.secondMoment, law.secondMoment - normSq(fullGradient())})
		if !floats.EqualApprox(got, want, 1e-12) {
			t.Errorf("%s: probability, mean, second moment and estimated variance are %v, want %v", law.name, got, want)
		}
	}
}

// checkChainNoise compares the mean of the chain's noise samples with the truth.
func checkChainNoise(t *testing.T, law law, observe func(*chain.Chain) chain.NoiseSample) {
	c := must(chain.New())
	var noise, full []float64
	for range 40_000 {
		sample := observe(c)
		noise, full = append(noise, sample.Noise), append(full, sample.FullGradNormSq)
	}
	trueFull := normSq(fullGradient())
	trueNoise := float64(law.sampler.State().BatchSize) * (law.secondMoment - trueFull)
	for want, samples := range map[float64][]float64{trueNoise: noise, trueFull: full} {
		if mean, deviation := stat.MeanStdDev(samples, nil); !(math.Abs(mean-want) < 4*deviation/math.Sqrt(float64(len(samples)))) {
			t.Errorf("%s: the chain estimates %g, want %g", law.name, mean, want)
		}
	}
}

func step(c *chain.Chain, b *sampler.Batch, o chain.Observation) chain.NoiseSample {
	o.GradNormSq = normSq(gradient(b))
	b.Describe(&o)
	must(c.Step(&o))
	return c.Last().Noise
}

func TestChainNoiseFromProbesIsUnbiased(t *testing.T) {
	for _, law := range laws() {
		var first, second sampler.Batch
		checkChainNoise(t, law, func(c *chain.Chain) chain.NoiseSample {
			withinEpoch(law.sampler, 4, n)
			law.sampler.Draw(&first)
			law.sampler.Draw(&second)
			g, h := gradient(&first), gradient(&second)
			step(c, &first, chain.Observation{})
			return step(c, &second, chain.Observation{Probe: chain.Probe{
				StepNormSq: 1, Cross: chain.Known(floats.Dot(g, h)), DifferenceSq: chain.Known(math.Pow(floats.Distance(g, h, 2), 2)),
			}})
		})
	}
}

func TestChainNoiseFromPartsIsUnbiased(t *testing.T) {
	for _, law := range laws()[:5] { // unequal pᵢ need Variance
		var b sampler.Batch
		checkChainNoise(t, law, func(c *chain.Chain) chain.NoiseSample {
			withinEpoch(law.sampler, 2, n)
			law.sampler.Draw(&b)
			parts := b.Split(2)
			g, h := gradient(&parts[0]), gradient(&parts[1])
			if mean := []float64{(g[0] + h[0]) / 2, (g[1] + h[1]) / 2}; !floats.EqualApprox(mean, gradient(&b), 1e-12) {
				t.Fatalf("%s: the parts average to %v, not %v", law.name, mean, gradient(&b))
			}
			return step(c, &b, chain.Observation{Parts: 2, PartNormSq: chain.Known((normSq(g) + normSq(h)) / 2)})
		})
	}
}
