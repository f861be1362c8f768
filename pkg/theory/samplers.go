// Package theory has the Expected Smoothness analysis of SGD: each sampler's constants (Proposition 1), and the bound
// on the gradient that they give for any sequence of steps (Theorem 1). docs/theory.md lists where it departs from
// the published formulas.
package theory

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/estune/estune/pkg/es"
)

// FiniteSum describes f = (1/n)·Σ fᵢ.
type FiniteSum struct {
	// Smoothness holds each sample's Lᵢ.
	Smoothness []float64
	// Heterogeneity is Δ = f* − (1/n)·Σ inf fᵢ. It is 0 if one x fits every sample.
	Heterogeneity float64
}

// L is the mean of the Lᵢ, which bounds the smoothness of f.
func (f FiniteSum) L() float64 { return sum(f.Smoothness) / float64(len(f.Smoothness)) }

// Replacement gives the constants of batch independent draws, each of sample i with a probability qᵢ in proportion to
// q[i], or uniform if q is nil: A = max Lᵢ/(τ·n·qᵢ), B = 1 − 1/τ and C = 2AΔ.
func (f FiniteSum) Replacement(batch int, q []float64) (es.Constants, error) {
	if q == nil {
		q = slices.Repeat([]float64{1}, len(f.Smoothness))
	}
	if err := cmp.Or(f.check(batch, math.MaxInt), f.checkChances(q, math.MaxFloat64)); err != nil {
		return es.Constants{}, err
	}
	n, tau, total := float64(len(q)), float64(batch), sum(q)
	return f.constants(1-1/tau, func(i int) float64 { return total / (tau * n * q[i]) }), nil
}

// Independent gives the constants of taking each sample i with the probability p[i]: A = max (1−pᵢ)·Lᵢ/(pᵢ·n), B = 1
// and C = 2AΔ.
func (f FiniteSum) Independent(p []float64) (es.Constants, error) {
	if err := cmp.Or(f.check(1, 1), f.checkChances(p, 1)); err != nil {
		return es.Constants{}, err
	}
	return f.constants(1, func(i int) float64 { return (1 - p[i]) / (p[i] * float64(len(p))) }), nil
}

// TauNice gives the constants of a uniform subset of batch samples: A = (n−τ)/(τ(n−1))·max Lᵢ, B = n(τ−1)/(τ(n−1))
// and C = 2AΔ. A batch of a shuffled epoch has the same distribution.
func (f FiniteSum) TauNice(batch int) (es.Constants, error) {
	if err := f.check(batch, len(f.Smoothness)); err != nil {
		return es.Constants{}, err
	}
	n, tau := float64(len(f.Smoothness)), float64(batch)
	share := (n - tau) / (tau * max(1, n-1))
	return f.constants(1-share, func(int) float64 { return share }), nil
}

// constants turns E‖g‖² = B·G + (1/n)·Σ weight(i)·‖∇fᵢ‖² into the model, by ‖∇fᵢ‖² ≤ 2Lᵢ(fᵢ − inf fᵢ).
func (f FiniteSum) constants(b float64, weight func(i int) float64) es.Constants {
	var a float64
	for i, l := range f.Smoothness {
		a = max(a, l*weight(i))
	}
	return es.Constants{A: a, B: b, C: 2 * a * f.Heterogeneity}
}

// BestQ is the qᵢ = Lᵢ/Σ Lⱼ that minimise A under Replacement. They bring it from max Lᵢ/τ down to the mean Lᵢ/τ.
func (f FiniteSum) BestQ() []float64 {
	q, total := slices.Clone(f.Smoothness), sum(f.Smoothness)
	for i := range q {
		q[i] /= total
	}
	return q
}

// BestP is the pᵢ = Lᵢ/(Lᵢ + n·A) that minimise A under Independent, among those with the expected batch size.
func (f FiniteSum) BestP(batch int) ([]float64, error) {
	if err := f.check(batch, len(f.Smoothness)); err != nil {
		return nil, err
	}
	p := make([]float64, len(f.Smoothness))
	// The size is convex and falling in n·A, so Newton's method rises to the root from 0.
	for nA := 0.0; ; {
		var slope float64
		for i, l := range f.Smoothness {
			p[i] = l / (l + nA)
			slope += p[i] / (l + nA)
		}
		next := nA + (sum(p)-float64(batch))/slope
		if !(next > nA*(1+1e-14)) {
			return p, nil
		}
		nA = next
	}
}

func (f FiniteSum) check(batch, largest int) error {
	switch {
	case len(f.Smoothness) == 0:
		return errors.New("there are no samples")
	case batch < 1:
		return fmt.Errorf("the batch size is %d; it must be at least 1", batch)
	case batch > largest:
		return fmt.Errorf("a batch of %d cannot be drawn from %d samples without replacement", batch, largest)
	}
	for _, l := range f.Smoothness {
		if err := positive("a sample's smoothness", l); err != nil {
			return err
		}
	}
	return notNegative("the heterogeneity", f.Heterogeneity)
}

func (f FiniteSum) checkChances(chances []float64, largest float64) error {
	if len(chances) != len(f.Smoothness) {
		return fmt.Errorf("there are %d probabilities for %d samples", len(chances), len(f.Smoothness))
	}
	for i, p := range chances {
		if !(p > 0 && p <= largest) {
			return fmt.Errorf("the probability of sample %d is %g; it must be above 0 and at most 1", i+1, p)
		}
	}
	return nil
}

func sum(values []float64) (total float64) {
	for _, x := range values {
		total += x
	}
	return total
}

func positive(name string, x float64) error {
	if !(x > 0 && x <= math.MaxFloat64) {
		return fmt.Errorf("%s is %g; it must be finite and above 0", name, x)
	}
	return nil
}

func notNegative(name string, x float64) error {
	if !(x >= 0 && x <= math.MaxFloat64) {
		return fmt.Errorf("%s is %g; it must be finite and not negative", name, x)
	}
	return nil
}
