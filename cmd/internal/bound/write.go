package bound

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"

	"github.com/estune/estune/pkg/chain"
)

// shownProbabilities is the longest list that the text gives in full.
const shownProbabilities = 12

// WriteText writes the answer for a person.
func (a *Answer) WriteText(w io.Writer) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	a.writeOpening(t)
	fmt.Fprintf(t, "\nConstants from %s:\n  L = %.6g, A = %.6g, B = %.6g, C = %.6g, f(x₀) − f* = %.6g\n", a.Source, a.L, a.A, a.B, a.C, a.Gap)
	if n := len(a.Probabilities); n > shownProbabilities {
		fmt.Fprintf(t, "Probabilities that minimise A: %.4g and %d more (see --json)\n", a.Probabilities[:shownProbabilities], n-shownProbabilities)
	} else if n > 0 {
		fmt.Fprintf(t, "Probabilities that minimise A: %.4g\n", a.Probabilities)
	}
	if a.Run != nil {
		a.Run.writeText(t)
	}
	fmt.Fprintf(t, "\nBound on min E‖∇f‖² for plain SGD, a priori:\n  schedule\trate\tstep size\tafter %d steps\tsteps to reach %.4g\n", a.Steps, a.Target)
	for _, f := range a.Schedules {
		needed := "not reached; at best " + formatBound(f.Nearest, a.trivial())
		if f.StepsNeeded != nil {
			needed = fmt.Sprintf("%d at step size %.4g", *f.StepsNeeded, f.StepSizeNeeded.Or(0))
		}
		fmt.Fprintf(t, "  %s\t%s\t%.4g\t%s\t%s\n", f.Schedule, f.Rate, f.StepSize, formatBound(f.Bound, a.trivial()), needed)
	}
	for _, f := range a.Schedules {
		if f.Vacuous != "" {
			fmt.Fprintf(t, "The %s bound is vacuous, as ‖∇f‖² starts at %.4g at the most: %s.\n", f.Schedule, a.trivial(), f.Vacuous)
		}
	}
	return t.Flush()
}

// writeOpening gives what a reader can act on.
func (a *Answer) writeOpening(w io.Writer) {
	fmt.Fprintf(w, "Keep the step of plain SGD under 2/(L·B): %s\n", format(a.StepCap, "no limit, as B is 0"))
	best := slices.MinFunc(a.Schedules, func(a, b Forecast) int { return cmp.Compare(a.Bound.Or(math.Inf(1)), b.Bound.Or(math.Inf(1))) })
	if best.Vacuous != "" {
		fmt.Fprintf(w, "The theorem guarantees nothing for %d steps: see below.\n", a.Steps)
	} else {
		fmt.Fprintf(w, "In %d steps the %s schedule from the step size %.4g brings E‖∇f‖² under %.4g, from at most %.4g.\n",
			a.Steps, best.Schedule, best.StepSize, best.Bound.Or(0), a.trivial())
	}
	if r := a.Run; r != nil && r.Stepwise.Or(r.Start) < r.Start {
		fmt.Fprintf(w, "The run's own steps bring it under %.4g, from %.4g.\n", r.Stepwise.Or(0), r.Start)
	}
}

func (r *Run) writeText(w io.Writer) {
	fmt.Fprintf(w, "\nBound on min E‖∇f‖² over %d steps of the run:\n", r.Steps)
	if r.Inapplicable != "" {
		fmt.Fprintf(w, "  none: %s\n", r.Inapplicable)
	} else {
		fmt.Fprintf(w, "  step by step\t%s\n  from its losses\t%s\n  a priori\t%s\n",
			formatBound(r.Stepwise, r.Start), formatBound(r.Observed, r.Start), formatBound(r.APriori, r.Start))
	}
	if r.SmallestGrad.IsKnown() {
		fmt.Fprintf(w, "  smallest estimate of ‖∇f‖² in the run\t%s\n", format(r.SmallestGrad, ""))
	}
	if r.Vacuous != "" {
		fmt.Fprintf(w, "A bound is of use if it is under %.4g, where ‖∇f‖² starts. %s.\n", r.Start, r.Vacuous)
	}
}

// formatBound leaves out a number that is far beyond where ‖∇f‖² starts.
func formatBound(v chain.Value, start float64) string {
	if v.Or(0) > 100*start {
		return "vacuous"
	}
	return format(v, "vacuous")
}

func format(v chain.Value, unknown string) string {
	if x, ok := v.Get(); ok {
		return fmt.Sprintf("%.6g", x)
	}
	return unknown
}
