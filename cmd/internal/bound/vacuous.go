package bound

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/theory"
)

// The reasons for which a bound says nothing.
const (
	reasonGrowth = "the proof must allow the gap to grow by exp(L·A·Σ η²)"
	reasonNoise  = "steps of this size let too much noise through; lower the step or enlarge the batch"
	reasonShort  = "the steps are too few or too small to be sure of any progress"
	reasonCap    = "the largest step is so near 2/(L·B) that the theorem counts no progress for any"
)

// trivial is 2·L·gap, which ‖∇f‖² cannot exceed before the first step.
func (a *Answer) trivial() float64 { return 2 * a.L * a.Gap }

// whyVacuous takes the terms away one by one, until the bound is of use.
func (a *Answer) whyVacuous(s theory.Schedule, plan theory.Plan) string {
	p := a.Problem
	isOfUse := func() bool { return p.Plan(s, plan.Steps, plan.StepSize).Bound < a.trivial() }
	if isOfUse() {
		return ""
	}
	if p.A = 0; isOfUse() {
		return reasonGrowth
	}
	if p.C = 0; isOfUse() {
		return reasonNoise
	}
	return reasonShort
}

// judge says which of the run's bounds are no lower than ‖∇f‖² was at its start, and why.
func (r *Run) judge(t *theory.Tally, start float64) {
	isVacuous := func(v chain.Value) bool { return !(v.Or(start) < start) }
	r.Start = start
	switch noise, _ := t.Stepwise(0); {
	case r.Inapplicable != "":
	case isVacuous(r.Stepwise) && 2*noise > r.Stepwise.Or(0):
		r.Vacuous = "All three are vacuous: " + reasonNoise
	case isVacuous(r.Stepwise):
		r.Vacuous = "All three are vacuous: " + reasonShort
	case isVacuous(r.Observed):
		r.Vacuous = "The last two are vacuous: " + reasonCap
	case isVacuous(r.APriori):
		r.Vacuous = "The one a priori is vacuous: " + reasonGrowth
	}
}
