package run

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// display shows a run's progress: as a bar on a terminal, and else as a line now and then.
type display struct {
	out   io.Writer
	bar   *progressbar.ProgressBar
	steps int
	every time.Duration
	shown time.Time
}

func newDisplay(out io.Writer, steps int) *display {
	d := &display{out: out, steps: steps, every: 10 * time.Second}
	if isTerminal(out) {
		d.every = time.Second / 8
		d.bar = progressbar.NewOptions(steps, progressbar.OptionSetWriter(out), progressbar.OptionSetWidth(14), progressbar.OptionClearOnFinish())
	}
	return d
}

func isTerminal(out io.Writer) bool {
	file, ok := out.(*os.File)
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

// show takes the number of steps done, and the chain's latest step.
func (d *display) show(step int, last *chain.Input) {
	if time.Since(d.shown) < d.every && step < d.steps {
		return
	}
	d.shown = time.Now()
	status := fmt.Sprintf("loss %.3f  step size %.1e  batch %d",
		last.Signals.Number(signals.LossMean).Or(last.Observation.Loss), last.Decision.StepSize, last.Observation.BatchSize)
	if d.bar == nil {
		fmt.Fprintf(d.out, "%3d%%  %d/%d  %s\n", 100*int64(step)/int64(d.steps), step, d.steps, status)
		return
	}
	d.bar.Describe(status)
	_ = d.bar.Set(step) // a display that fails must not end the run
}

// say prints a line of its own.
func (d *display) say(message string) {
	d.clear()
	fmt.Fprintln(d.out, message)
}

func (d *display) clear() {
	if d.bar != nil {
		_ = d.bar.Clear()
	}
}
