package replay

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/estune/estune/pkg/chain"
)

// Summary compares a replay with its log. Step numbers are the log's, from 1.
type Summary struct {
	// Steps counts the steps replayed, skipped ones included, and Differing those with another decision.
	Steps       int64        `json:"steps"`
	Differing   int64        `json:"differing"`
	Differences []Difference `json:"differences"`
	StepRatio   StepRatio    `json:"step_ratio,omitzero"`
	// StoppedAt is the step at which the chain stopped a run that had gone on. The replay ends there.
	StoppedAt  int64  `json:"stopped_at,omitzero"`
	StopReason string `json:"stop_reason,omitzero"`
	// Signals are those that ended the replay with another value, or that the run did not have.
	Signals []SignalChange `json:"signals,omitempty"`
	// Failures name the plugins that failed, and Notes say why the replay may not match the run.
	Failures []string `json:"failures,omitempty"`
	Notes    []string `json:"notes,omitempty"`
}

// Difference tells how one part of the decision differed. Recorded and Replayed are its values at the First step.
type Difference struct {
	Field    string `json:"field"`
	Steps    int64  `json:"steps"`
	First    int64  `json:"first"`
	Last     int64  `json:"last"`
	Recorded any    `json:"recorded"`
	Replayed any    `json:"replayed"`
}

// StepRatio is the replayed step size over the recorded one, where neither is 0. Its Mean is geometric.
type StepRatio struct {
	Mean    float64 `json:"mean"`
	Least   float64 `json:"least"`
	LeastAt int64   `json:"least_at"`
	Most    float64 `json:"most"`
	MostAt  int64   `json:"most_at"`
}

// SignalChange is a signal's value at the last step: a number, a text, or nil if it is unknown.
type SignalChange struct {
	Name     string `json:"name"`
	Recorded any    `json:"recorded"`
	Replayed any    `json:"replayed"`
}

// Print writes the summary for a person.
func (s *Summary) Print(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if s.Differing == 0 {
		fmt.Fprintf(w, "All %d decisions are the same as recorded.\n", s.Steps)
	} else {
		fmt.Fprintf(w, "%d of %d decisions differ.\n\nfield\tsteps\tfirst\tlast\trecorded at first\treplayed at first\n", s.Differing, s.Steps)
	}
	for _, d := range s.Differences {
		fmt.Fprintf(w, "%s\t%d\t%d\t%d\t%s\n", d.Field, d.Steps, d.First, d.Last, pair(d.Recorded, d.Replayed))
	}
	if r := s.StepRatio; r.Least != 1 && r.Least != 0 || r.Most > 1 {
		fmt.Fprintf(w, "\nThe step size is %.3g times the recorded one on average, from %.3g (step %d) to %.3g (step %d).\n",
			r.Mean, r.Least, r.LeastAt, r.Most, r.MostAt)
	}
	if s.StoppedAt > 0 {
		fmt.Fprintf(w, "\nThe chain would have stopped the run at step %d: %s.\n", s.StoppedAt, s.StopReason)
	}
	if len(s.Signals) > 0 {
		fmt.Fprint(w, "\nsignal at the last step\trecorded\treplayed\n")
	}
	for _, c := range s.Signals {
		fmt.Fprintf(w, "%s\t%s\n", c.Name, pair(c.Recorded, c.Replayed))
	}
	if len(s.Failures)+len(s.Notes) > 0 {
		fmt.Fprintln(w)
	}
	for _, failure := range s.Failures {
		fmt.Fprintf(w, "Failure: %s.\n", failure)
	}
	for _, note := range s.Notes {
		fmt.Fprintf(w, "Note: %s.\n", note)
	}
	return w.Flush()
}

// pair shows two values as cells, with four digits, or all if that would hide their difference.
func pair(a, b any) string {
	if show(a, "%.4g") == show(b, "%.4g") {
		return show(a, "%v") + "\t" + show(b, "%v")
	}
	return show(a, "%.4g") + "\t" + show(b, "%.4g")
}

func show(value any, numberFormat string) string {
	text := fmt.Sprint(value)
	switch value := value.(type) {
	case nil:
		text = ""
	case float64:
		text = fmt.Sprintf(numberFormat, value)
	case chain.Measure:
		text = strings.Join(value.Names(), ", ")
	}
	if text == "" {
		return "-"
	}
	return strings.Trim(fmt.Sprintf("%q", text), `"`) // A log's text must not reach the terminal as control codes.
}
