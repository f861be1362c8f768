package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/estune/estune/cmd/internal/stress"
)

// ruinTable shows which methods ruin which tasks.
type ruinTable struct {
	methods  []stress.Method
	outcomes []stress.Outcome
}

// RunGenerated trains count tasks drawn from the seeds that follow firstSeed, and writes how many each method ruins.
func RunGenerated(ctx context.Context, o Options, firstSeed uint64, count int, w io.Writer) error {
	chosen, err := choose("method", methods, Methods(), o.Methods)
	if err := errors.Join(err, o.checkOptimizer()); err != nil {
		return err
	}
	if count < 1 {
		return fmt.Errorf("the number of generated tasks is %d; it must be at least 1", count)
	}
	if chosen = ofFullLength(chosen); len(chosen) == 0 {
		return errors.New("the generated tasks need a method that runs for their whole length")
	}
	contest := stress.Contest{Methods: chosen, Recipe: o.Recipe, Optimizer: o.Optimizer}
	t := ruinTable{methods: chosen}
	if t.outcomes, err = contest.HoldGenerated(ctx, firstSeed, count); err != nil {
		return err
	}
	return writeTables(w, t.ruinedRuns(), t.summary())
}

// contestants are the methods and then Prodigy.
func (t *ruinTable) contestants() []string {
	return append(names(t.methods, func(m stress.Method) string { return m.Name }), "prodigy")
}

func figure(o *stress.Outcome, contestant int) float64 {
	if contestant == len(o.Figures) {
		return o.Prodigy
	}
	return o.Figures[contestant]
}

// losses returns what a contestant loses on each task, and on how many it is ruined.
func losses(outcomes []stress.Outcome, contestant int) (lost []float64, ruined int) {
	for i := range outcomes {
		o := &outcomes[i]
		if lost = append(lost, o.Lost(figure(o, contestant))); o.Ruined(figure(o, contestant)) {
			ruined++
		}
	}
	return lost, ruined
}

func (t *ruinTable) summary() [][]string {
	lines := [][]string{{"Method", "Runs", "Ruined", "Share", "Lost: median", "9 in 10 under"}}
	for i, name := range t.contestants() {
		lost, ruined := losses(t.outcomes, i)
		slices.Sort(lost)
		lines = append(lines, []string{
			name, fmt.Sprint(len(lost)), fmt.Sprint(ruined), formatShare(float64(ruined) / float64(len(lost))),
			formatShare(median(lost)), formatShare(lost[len(lost)*9/10]),
		})
	}
	return lines
}

// byKind has the most that each contestant loses over a kind's seeds, marked if a run is ruined.
func (t *ruinTable) byKind() [][]string {
	lines := [][]string{append([]string{"Kind"}, t.contestants()...)}
	for rest := t.outcomes; len(rest) > 0; {
		name := rest[0].Task.Name
		count := slices.IndexFunc(rest, func(o stress.Outcome) bool { return o.Task.Name != name })
		if count < 0 {
			count = len(rest)
		}
		line := []string{name}
		for i := range t.contestants() {
			lost, ruined := losses(rest[:count], i)
			line = append(line, formatShare(slices.Max(lost))+map[bool]string{true: " ruined"}[ruined > 0])
		}
		lines, rest = append(lines, line), rest[count:]
	}
	return lines
}

// ruinedRuns lists those of the first method.
func (t *ruinTable) ruinedRuns() [][]string {
	lines := [][]string{{"Ruined by " + t.contestants()[0], "Lost", "The usual rate", "Prodigy", "Task"}}
	for _, o := range t.outcomes {
		if own := figure(&o, 0); o.Ruined(own) {
			lines = append(lines, []string{
				o.Task.Name, formatShare(o.Lost(own)), formatShare(o.Lost(o.Usual)), formatShare(o.Lost(o.Prodigy)), o.Task.String(),
			})
		}
	}
	return lines
}

func formatShare(share float64) string {
	switch {
	case math.IsInf(share, 1):
		return "diverged"
	case share >= 10:
		return fmt.Sprintf("%.2g×", share)
	}
	return fmt.Sprintf("%.1f%%", 100*share)
}
