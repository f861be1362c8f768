package study

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/estune/estune/cmd/internal/run"
	"github.com/estune/estune/pkg/report"
	"github.com/estune/estune/pkg/sampler"
)

// Verdict is verdict.json. Its lists are in the order of Samplers.
type Verdict struct {
	Format   int            `json:"format"`
	Samplers []sampler.Kind `json:"samplers"`
	// Updates counts those of all runs, and Limited those whose step a limit cut.
	Updates     int64           `json:"updates"`
	Limited     int64           `json:"limited_updates"`
	Equivalence Equivalence     `json:"samplers_are_equivalent"`
	Fit         Claim[Tracking] `json:"es_fits"`
	TwoPhases   Claim[Phases]   `json:"noise_has_two_phases"`

	// Folder holds the study's files.
	Folder string `json:"-"`
}

// Claim is judged under each sampler, and has the outcome of most of them.
type Claim[T any] struct {
	Outcome   Outcome `json:"outcome"`
	BySampler []T     `json:"by_sampler"`
}

func judge(arms []arm, window int) *Verdict {
	v := &Verdict{Format: format, Equivalence: judgeEquivalence(arms)}
	var fits, phases []Outcome
	for _, a := range arms {
		tracking, split := track(a.rows, window), splitPhases(a.rows)
		v.Samplers, v.Updates, v.Limited = append(v.Samplers, a.sampler), v.Updates+a.updates, v.Limited+a.limited
		v.Fit.BySampler, fits = append(v.Fit.BySampler, tracking), append(fits, tracking.Outcome)
		v.TwoPhases.BySampler, phases = append(v.TwoPhases.BySampler, split), append(phases, split.Outcome)
	}
	v.Fit.Outcome, v.TwoPhases.Outcome = majority(fits), majority(phases)
	return v
}

// String is the verdict for a person.
func (v *Verdict) String() string {
	return fmt.Sprintf("%s%s, %s and the runs are in %s\n", v.findings(), run.ReportFile, verdictFile, v.Folder)
}

// writeReport writes the report of the logs, with the verdict at its top.
func (v *Verdict) writeReport(folder *run.Folder, logs []string) error {
	page := report.Report{Title: "Noise study", Preface: v.findings()}
	if err := page.ReadFiles(logs...); err != nil {
		return err
	}
	return page.WriteFile(folder.File(run.ReportFile))
}

func (v *Verdict) findings() string {
	var text strings.Builder
	table := func(header string, row func(i int) string) {
		w := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
		fmt.Fprintf(w, "   sampler\t%s\n", header)
		for i, kind := range v.Samplers {
			fmt.Fprintf(w, "   %s\t%s\n", kind, row(i))
		}
		w.Flush()
	}
	e := &v.Equivalence
	fmt.Fprintf(&text, "1. The samplers are equivalent: %s.\n", e.Outcome)
	table(fmt.Sprintf("final full loss\ttest accuracy (seeds: %d)", e.Seeds), func(i int) string {
		return fmt.Sprintf("%.4g\t%.1f%%", e.Loss.Means[i], 100*e.Accuracy.Means[i])
	})
	text.WriteString(e.Loss.inWords("Losses", 1, "") + e.Accuracy.inWords("Accuracies", 100, " points"))

	fmt.Fprintf(&text, "\n2. The ES model fits the second moment: %s.\n", v.Fit.Outcome)
	table("median residual\tmean residual\tprediction error\tbounded variance's\tunder envelope\toutcome", func(i int) string {
		t := v.Fit.BySampler[i]
		return fmt.Sprintf("%.1f%%\t%+.1f%%\t%.1f%%\t%.1f%%\t%.0f%%\t%s", 100*t.Residual, 100*t.Bias, 100*t.Error, 100*t.BoundedError, 100*t.Coverage, t.Outcome)
	})
	fmt.Fprintf(&text, "   It holds if the next measurement is predicted within %.0f%% in the median, and the mean residual is within %.0f%%.\n",
		100*errorTolerance, 100*biasTolerance)

	fmt.Fprintf(&text, "\n3. The noise has two phases, and geometry dominates the second: %s.\n", v.TwoPhases.Outcome)
	table("first third: A, B, C\tgeometry's share\tthe rest: A, B, C\tgeometry's share\toutcome", func(i int) string {
		p := v.TwoPhases.BySampler[i]
		return fmt.Sprintf("%s\t%s\t%s", p.Early.cells(), p.Late.cells(), p.Outcome)
	})
	text.WriteString("   It holds if the 90% interval of the share of (B−1)·G in the noise is under a half at first, and then over.\n")

	fmt.Fprintf(&text, "\nA limit cut the step in %d of %d updates.\n", v.Limited, v.Updates)
	return text.String()
}

func (c Comparison) inWords(subject string, scale float64, unit string) string {
	words := fmt.Sprintf("   %s differ by up to %.2g%s (tolerance %.2g)", subject, scale*c.Gap, unit, scale*c.Tolerance)
	if p, ok := c.P.Get(); ok {
		return fmt.Sprintf("%s; one run scatters by %.2g (p = %.2g).\n", words, scale*c.Scatter.Or(0), p)
	}
	return words + "; telling a difference from chance takes more --seeds.\n"
}

func (p Phase) cells() string {
	return fmt.Sprintf("%.2g, %.3g, %.2g\t%.0f%% (%.0f–%.0f)", p.A, p.B, p.C, 100*p.Geometry, 100*p.GeometryLow, 100*p.GeometryHigh)
}
