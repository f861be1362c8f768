package bound

import (
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/estune/estune/pkg/chain"
)

// shownProbabilities is the longest list that the text gives in full.
const shownProbabilities = 12

// WriteText writes the answer for a person.
func (a *Answer) WriteText(w io.Writer) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(t, "Constants from %s:\n  L = %.6g, A = %.6g, B = %.6g, C = %.6g, f(x₀) − f* = %.6g\n", a.Source, a.L, a.A, a.B, a.C, a.Gap)
	if n := len(a.Probabilities); n > shownProbabilities {
		fmt.Fprintf(t, "Probabilities that minimise A: %.4g and %d more (see --json)\n", a.Probabilities[:shownProbabilities], n-shownProbabilities)
	} else if n > 0 {
		fmt.Fprintf(t, "Probabilities that minimise A: %.4g\n", a.Probabilities)
	}
	fmt.Fprintf(t, "Largest admissible step, 2/(L·B): %s\n", format(a.StepCap, "no limit, as B is 0"))
	if a.Run != nil {
		a.Run.writeText(t)
	}
	fmt.Fprintf(t, "\nBound on min E‖∇f‖² for plain SGD, a priori:\n  schedule\trate\tstep size\tafter %d steps\tsteps to reach %.4g\n", a.Steps, a.Target)
	for _, f := range a.Schedules {
		needed := "not reached; at best " + format(f.Nearest, "infinite")
		if f.StepsNeeded != nil {
			needed = fmt.Sprintf("%d at step size %.4g", *f.StepsNeeded, f.StepSizeNeeded.Or(0))
		}
		fmt.Fprintf(t, "  %s\t%s\t%.4g\t%s\t%s\n", f.Schedule, f.Rate, f.StepSize, format(f.Bound, "infinite"), needed)
	}
	return t.Flush()
}

func (r *Run) writeText(w io.Writer) {
	fmt.Fprintf(w, "\nBound on min E‖∇f‖² over %d steps of the run:\n", r.Steps)
	if r.Inapplicable != "" {
		fmt.Fprintf(w, "  none: %s\n", r.Inapplicable)
	} else {
		fmt.Fprintf(w, "  from its losses\t%s\n  the same, step by step\t%s\n  a priori\t%s\n",
			format(r.Observed, "infinite, as a step was at the cap"), format(r.Stepwise, "infinite"), format(r.APriori, "infinite"))
	}
	if r.SmallestGrad.IsKnown() {
		fmt.Fprintf(w, "  smallest estimate of ‖∇f‖² in the run\t%s\n", format(r.SmallestGrad, ""))
	}
}

func format(v chain.Value, unknown string) string {
	if x, ok := v.Get(); ok {
		return fmt.Sprintf("%.6g", x)
	}
	return unknown
}
