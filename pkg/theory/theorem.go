package theory

import (
	"cmp"
	"fmt"
	"math"

	"github.com/estune/estune/pkg/es"
)

// Problem holds what Theorem 1 needs to know.
type Problem struct {
	L float64 `json:"L"`
	// Constants are those of the batch's gradient.
	es.Constants
	// Gap is f(x₀) − f*.
	Gap float64 `json:"gap"`
}

// Validate returns an error for numbers that no problem has.
func (p Problem) Validate() error {
	return cmp.Or(positive("L", p.L), notNegative("A", p.A), notNegative("B", p.B), notNegative("C", p.C), notNegative("the gap", p.Gap))
}

// MaxStep is 2/(L·B), which every step must stay under. It is infinite if B is 0.
func (p Problem) MaxStep() float64 { return 2 / (p.L * p.B) }

// Tally adds up Theorem 1's bound on min E‖∇f(xₖ)‖² over k < K, for any K steps. The constants may change from step
// to step, as when the batch grows.
type Tally struct {
	// Steps counts the steps, and over those that were not under 2/(L·B).
	Steps int64
	over  int64

	// length is Σ η, load the largest L·B·η, and descent Σ η(1 − L·B·η/2).
	length, load, descent float64
	// noise is Σ L·η²·(A·δ + C/2).
	noise float64
	// The most that the gap can be is (1 + growth)·δ₀ + added.
	growth, added float64
	invalid       error
}

// Add takes a step and the gap E f − f* before it, which APriori does not need. It does not read p.Gap.
func (t *Tally) Add(p Problem, step, gap float64) {
	if t.invalid == nil && !(step >= 0 && step <= math.MaxFloat64) {
		t.invalid = notNegative(fmt.Sprintf("step %d", t.Steps+1), step)
	}
	t.Steps++
	load, curved := p.L*p.B*step, p.L*step*step
	if load >= 2 {
		t.over++
	}
	t.length, t.load, t.descent = t.length+step, max(t.load, load), t.descent+step*max(0, 1-load/2)
	t.noise += curved * (p.A*gap + p.C/2)
	if rate := curved * p.A; rate > 0 {
		t.growth += rate * (1 + t.growth)
		t.added += rate * t.added
	}
	t.added += curved * p.C / 2
}

// Observed is Theorem 1 from the first gap and those that were added.
func (t *Tally) Observed(gap float64) (float64, error) { return t.divide(gap + max(0, t.noise)) }

// APriori is Theorem 1 with E δₖ₊₁ ≤ (1 + L·A·η²)·E δₖ + L·C·η²/2 in place of observed gaps. The theorem's numerator
// is then the last of these limits.
func (t *Tally) APriori(gap float64) (float64, error) {
	if gap > 0 {
		gap *= 1 + t.growth
	}
	return t.divide(gap + t.added)
}

func (t *Tally) divide(numerator float64) (float64, error) {
	if t.over > 0 {
		return 0, fmt.Errorf("%d of %d steps are not under 2/(L·B)", t.over, t.Steps)
	}
	return t.quotient(numerator, t.length*(1-t.load/2))
}

// Stepwise is Observed before the proof replaces each step by the largest. It is never above Observed, and it allows
// steps at the cap itself, which merely count for no progress.
func (t *Tally) Stepwise(gap float64) (float64, error) {
	if t.load > 2*(1+1e-9) {
		return t.divide(0)
	}
	return t.quotient(gap+max(0, t.noise), t.descent)
}

func (t *Tally) quotient(numerator, progress float64) (float64, error) {
	if t.invalid != nil {
		return 0, t.invalid
	}
	if !(progress > 0) {
		return 0, fmt.Errorf("none of %d steps is both above 0 and under 2/(L·B)", t.Steps)
	}
	return numerator / progress, nil
}
