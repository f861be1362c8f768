package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"gonum.org/v1/gonum/stat"
)

// Score is the mean outcome of a method over the seeds.
type Score struct {
	// Loss is infinite if a run diverged.
	Loss, Accuracy, Updates float64
	Diverged                int
}

func scoreOf(runs []Result) Score {
	var s Score
	for _, r := range runs {
		count := float64(len(runs))
		s.Loss, s.Accuracy, s.Updates = s.Loss+r.Loss/count, s.Accuracy+r.Accuracy/count, s.Updates+float64(r.Updates)/count
		if r.Diverged {
			s.Loss, s.Diverged = math.Inf(1), s.Diverged+1
		}
	}
	return s
}

// Row is one task's scores.
type Row struct {
	Task, Optimizer string
	HeldOut         bool
	// Rate is the sweep's best, IsLinear its decay, and Best its score.
	Rate     float64
	IsLinear bool
	Best     Score
	Methods  map[string]Score
}

// Ratio is a method's loss over the sweep's best.
func (r Row) Ratio(method string) float64 { return r.Methods[method].Loss / r.Best.Loss }

// Table is the outcome of a benchmark.
type Table struct {
	Rows  []Row
	kinds ruinTable
}

// methods lists those that every row has.
func (t *Table) methods() []string {
	return slices.DeleteFunc(slices.Concat(Methods(), peers), func(name string) bool {
		return slices.ContainsFunc(t.Rows, func(r Row) bool { _, ok := r.Methods[name]; return !ok })
	})
}

// Write prints Markdown tables: each task's loss over the sweep's best and a summary of each method, the same for
// the other optimizers, which no peer takes, and then what each method loses on the awkward kinds.
func (t *Table) Write(w io.Writer) error {
	var tables [][][]string
	for _, ofOthers := range []bool{false, true} {
		group := Table{Rows: slices.DeleteFunc(slices.Clone(t.Rows), func(r Row) bool { return isOther(r.Optimizer) != ofOthers })}
		if len(group.Rows) > 0 {
			byTask, summary := group.tables()
			tables = append(tables, byTask, summary)
		}
	}
	if len(t.kinds.outcomes) > 0 {
		tables = append(tables, t.kinds.byKind(), t.kinds.summary())
	}
	return writeTables(w, tables...)
}

func (t *Table) tables() (byTask, summary [][]string) {
	byTask = [][]string{append([]string{"Task", "Optimizer", "Best rate", "Its loss"}, t.methods()...)}
	for _, r := range t.Rows {
		line := []string{r.Task, r.Optimizer, fmt.Sprintf("2^%g", math.Log2(r.Rate)), fmt.Sprintf("%.4g", r.Best.Loss)}
		if r.IsLinear {
			line[2] += ", linear"
		}
		if r.HeldOut {
			line[0] += " (held out)"
		}
		for _, name := range t.methods() {
			line = append(line, formatRatio(r.Ratio(name)))
		}
		byTask = append(byTask, line)
	}
	summary = [][]string{{"Method", "Tasks", "Median", "Worst", "Mean shortfall", "Accuracy: median, worst", "Updates", "Diverged"}}
	heldOut := slices.DeleteFunc(slices.Clone(t.Rows), func(r Row) bool { return !r.HeldOut })
	for _, name := range t.methods() {
		summary = append(summary, append([]string{name, "all"}, summarize(t.Rows, name)...))
		if len(heldOut) > 0 && len(heldOut) < len(t.Rows) {
			summary = append(summary, append([]string{name, "held out"}, summarize(heldOut, name)...))
		}
	}
	return byTask, summary
}

func summarize(rows []Row, method string) []string {
	var ratios, shortfalls, points, updates []float64
	var diverged int
	for _, r := range rows {
		score := r.Methods[method]
		ratios, shortfalls = append(ratios, r.Ratio(method)), append(shortfalls, max(0, r.Ratio(method)-1))
		updates, diverged = append(updates, score.Updates/r.Best.Updates), diverged+score.Diverged
		if r.Best.Accuracy > 0 {
			points = append(points, 100*(score.Accuracy-r.Best.Accuracy))
		}
	}
	accuracy := ""
	if len(points) > 0 {
		accuracy = fmt.Sprintf("%+.2f, %+.2f", median(points), slices.Min(points))
	}
	return []string{
		formatRatio(median(ratios)), formatRatio(slices.Max(ratios)), formatRatio(stat.Mean(shortfalls, nil)),
		accuracy, fmt.Sprintf("%.2f", median(updates)), fmt.Sprint(diverged),
	}
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

func formatRatio(ratio float64) string {
	switch {
	case math.IsInf(ratio, 1):
		return "diverged"
	case ratio >= 10:
		return fmt.Sprintf("%.3g", ratio)
	}
	return fmt.Sprintf("%.3f", ratio)
}

func writeTables(w io.Writer, tables ...[][]string) error {
	columns := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	for i, lines := range tables {
		if i > 0 {
			fmt.Fprintln(columns)
		}
		for _, line := range slices.Insert(lines, 1, slices.Repeat([]string{"---"}, len(lines[0]))) {
			fmt.Fprintf(columns, "| %s\t|\n", strings.Join(line, "\t| "))
		}
	}
	return columns.Flush()
}
