package theory

import (
	"fmt"
	"math"

	"gonum.org/v1/gonum/integrate/quad"

	"github.com/estune/estune/pkg/schedule"
)

// Schedule is a shape for the steps: ηₖ = η·Kind.Factor(k, K, Power).
type Schedule struct {
	Kind schedule.Kind
	// Power is the polynomial schedule's α.
	Power float64
}

// Validate returns an error if the analysis does not cover the schedule.
func (s Schedule) Validate() error {
	if s.Kind == schedule.Polynomial && !(s.Power > 0 && s.Power < 1) {
		return fmt.Errorf("the power is %g; it must be between 0 and 1", s.Power)
	}
	return s.Kind.Validate()
}

// Rate is the order of Theorem 1's bound in K, while the gaps stay bounded.
func (s Schedule) Rate() string {
	switch {
	case s.Kind == schedule.Harmonic:
		return "O(1/log K)"
	case s.Kind != schedule.Polynomial:
		return "O(1/(ηK)) + O(η)"
	case s.Power == 0.5:
		return "O(log K/K^0.5)"
	}
	return fmt.Sprintf("O(1/K^%.6g)", min(s.Power, 1-s.Power))
}

// MaxSteps is the longest run that is considered.
const MaxSteps = 1e15

// exactSteps is the number of steps that are summed one by one. The rest are integrated, to about 1e-7.
const exactSteps = 1024

// run stands for the steps of a schedule: the sum of h over the steps is Σ counts[i]·h(factors[i]).
type run struct{ factors, counts []float64 }

func (s Schedule) run(steps int64) (r run) {
	total := float64(steps)
	if s.Kind == schedule.Constant {
		return run{factors: []float64{1}, counts: []float64{total}}
	}
	add := func(at, count float64) {
		r.factors, r.counts = append(r.factors, s.Kind.Factor(at, total, s.Power)), append(r.counts, count)
	}
	for k := range min(steps, exactSteps) {
		add(float64(k), 1)
	}
	var nodes, weights [10]float64
	quad.Legendre{}.FixedLocations(nodes[:], weights[:], 0, 1)
	for from, end := exactSteps-0.5, total-0.5; from < end; from *= 2 {
		width := min(from, end-from)
		for i, node := range nodes {
			add(from+node*width, weights[i]*width)
		}
	}
	return r
}

// logBound is the logarithm of Tally.APriori, whose recursion has a closed form while the constants stay the same:
// δ + C/2A grows by the factor 1 + L·A·η² at each step. The logarithm stays finite where the bound overflows.
func (r run) logBound(p Problem, step float64) float64 {
	var length, squares, logGrowth float64
	for i, factor := range r.factors {
		curved := p.L * step * factor * step * factor
		length += r.counts[i] * step * factor
		squares += r.counts[i] * curved
		logGrowth += r.counts[i] * math.Log1p(p.A*curved)
	}
	added := p.C * squares / 2
	if logGrowth > 0 {
		added = -p.C / 2 * (math.Expm1(-logGrowth) / p.A)
	}
	return logGrowth + math.Log(p.Gap+added) - math.Log(length*max(0, 1-step/p.MaxStep()))
}

// best minimises logBound, which is convex in the logarithm of the step.
func (r run) best(p Problem) (step, logBound float64) {
	high := math.Log(max(1e-250, min(p.MaxStep(), 1e9/p.L, 1e250)))
	at := minimise(high-120, high, func(x float64) float64 { return r.logBound(p, math.Exp(x)) })
	return math.Exp(at), r.logBound(p, math.Exp(at))
}

// minimise is a golden-section search, to 1e-8 of the range.
func minimise(low, high float64, f func(float64) float64) float64 {
	a, b := high-(high-low)/math.Phi, low+(high-low)/math.Phi
	fa, fb := f(a), f(b)
	for range 40 {
		if fb < fa {
			low, a, fa = a, b, fb
			b = low + (high-low)/math.Phi
			fb = f(b)
		} else {
			high, b, fb = b, a, fa
			a = high - (high-low)/math.Phi
			fa = f(a)
		}
	}
	return a
}

// Plan is a run of a schedule, with its bound a priori.
type Plan struct {
	Steps    int64
	StepSize float64
	// Bound is infinite if the step is not admissible, or the bound overflows.
	Bound float64
}

// Plan gives the bound after so many steps, at a cost that barely grows with them. A step size of 0 stands for the
// one that makes the bound least.
func (p Problem) Plan(s Schedule, steps int64, stepSize float64) Plan {
	var logBound float64
	if r := s.run(steps); stepSize == 0 {
		stepSize, logBound = r.best(p)
	} else {
		logBound = r.logBound(p, stepSize)
	}
	return Plan{Steps: steps, StepSize: stepSize, Bound: math.Exp(logBound)}
}

// StepsFor returns the shortest Plan whose bound is at most target. If none within MaxSteps is, it returns the one
// that comes nearest, and false.
func (p Problem) StepsFor(target float64, s Schedule, stepSize float64) (Plan, bool) {
	reaches := func(steps int64) bool { return p.Plan(s, steps, stepSize).Bound <= target }
	enough := int64(MaxSteps)
	if stepSize > 0 && !reaches(enough) {
		// With a fixed step the bound falls, and then rises as the gap that it must allow for grows.
		enough = int64(math.Round(math.Exp(minimise(0, math.Log(MaxSteps), func(x float64) float64 {
			below, share := math.Modf(math.Exp(x))
			a, b := s.run(int64(below)).logBound(p, stepSize), s.run(int64(below)+1).logBound(p, stepSize)
			return a + (b-a)*share
		}))))
	}
	if !reaches(enough) {
		return p.Plan(s, enough, stepSize), false
	}
	for tooFew := int64(0); enough-tooFew > 1; {
		// The answer may be anywhere in fifteen orders of magnitude, so the search halves their number.
		if middle := max(tooFew+1, int64(math.Sqrt(float64(tooFew))*math.Sqrt(float64(enough-1)))); reaches(middle) {
			enough = middle
		} else {
			tooFew = middle
		}
	}
	return p.Plan(s, enough, stepSize), true
}
