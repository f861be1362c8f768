package run

import (
	"fmt"
	"strings"
	"time"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

const summaryFormat = 1

// Summary is summary.json. A score is null if the model's loss overflows.
type Summary struct {
	Format     int `json:"format"`
	Parameters int `json:"parameters"`
	// TrainLoss is taken at the final weights, in inference mode and without augmentation.
	TrainLoss chain.Value `json:"train_loss"`
	TestLoss  chain.Value `json:"test_loss"`
	// TestAccuracy is between 0 and 1.
	TestAccuracy chain.Value `json:"test_accuracy"`
	Updates      int64       `json:"updates"`
	Samples      int64       `json:"samples"`
	Seconds      float64     `json:"seconds"`
	Course
	// StepCap, NoiseScale and Regime are as they last stood.
	StepCap    chain.Value    `json:"step_cap,omitzero"`
	NoiseScale chain.Value    `json:"noise_scale,omitzero"`
	Regime     string         `json:"regime,omitzero"`
	Settings   map[string]any `json:"settings"`

	// Folder holds the run's files.
	Folder string `json:"-"`
	task   *Task
}

// Course is what the chain's decisions add up to.
type Course struct {
	FirstLoss       chain.Value `json:"first_loss,omitzero"`
	LargestStepSize float64     `json:"largest_step_size"`
	LargestBatch    int         `json:"largest_batch"`
	// Limited counts the updates whose step a limit cut, and Skipped the gradients that were dropped.
	Limited int64 `json:"limited_updates"`
	Skipped int64 `json:"skipped_updates"`
	// Recoveries counts the times that the run went back to earlier weights.
	Recoveries int `json:"recoveries,omitzero"`
	// Warnings are the first few events that were trouble. Failures says what spoils the result.
	Warnings []string `json:"warnings,omitempty"`
	Failures []string `json:"failures,omitempty"`
	// StopReason says why a plugin ended the run early, if one did.
	StopReason string `json:"stop_reason,omitzero"`
}

func (c *Course) add(last *chain.Input) {
	d := &last.Decision
	if d.Stop {
		c.StopReason = "stopped: " + d.StopReason
	}
	for _, event := range last.Events {
		c.addEvent(event, last.Step+1)
	}
	if d.GoBack {
		c.Recoveries++
		return
	}
	if d.Skip {
		c.Skipped++
		return
	}
	if d.Limited() {
		c.Limited++
	}
	c.FirstLoss = chain.Known(c.FirstLoss.Or(last.Observation.Loss))
	c.LargestStepSize, c.LargestBatch = max(c.LargestStepSize, d.StepSize), max(c.LargestBatch, last.Observation.BatchSize)
}

const maxWarnings = 10

func (c *Course) addEvent(event chain.Event, step int64) {
	if !event.IsTrouble() || event.Name == chain.EventStop {
		return
	}
	if len(c.Warnings) < maxWarnings {
		c.Warnings = append(c.Warnings, fmt.Sprintf("step %d: %s", step, event.Message))
	}
	if event.Name == chain.EventPluginFailed || event.Name == chain.EventSkipping {
		c.Failures = append(c.Failures, event.Message)
	}
}

// String is the closing summary for a person.
func (s *Summary) String() string {
	var text strings.Builder
	row := func(label, format string, values ...any) {
		fmt.Fprintf(&text, "  %-15s"+format+"\n", append([]any{label}, values...)...)
	}
	settings := &s.task.Settings
	fmt.Fprintf(&text, "Trained %s (%d parameters) on %s in %v.\n\n", settings.Model, s.Parameters, s.task.Data.Name,
		time.Duration(s.Seconds*float64(time.Second)).Round(time.Second/10))
	if accuracy, ok := s.TestAccuracy.Get(); ok && s.TrainLoss.IsKnown() {
		row("test accuracy", "%.1f%%", 100*accuracy)
		row("training loss", "%.4g, from %.4g (test loss %.4g)", s.TrainLoss.Or(0), s.FirstLoss.Or(0), s.TestLoss.Or(0))
	} else {
		row("loss", "not finite")
	}
	row("step size", "up to %.3g; a limit cut it in %d of %d updates", s.LargestStepSize, s.Limited, s.Updates)
	if s.LargestBatch > settings.Batch {
		row("batch size", "grew from %d to %d, so %d updates did the work of %d", settings.Batch, s.LargestBatch, s.Updates, s.Samples/int64(settings.Batch))
	} else {
		row("batch size", "stayed at %d", settings.Batch)
	}
	if scale, ok := s.NoiseScale.Get(); ok {
		row("noise", "scale of %.0f samples at the end, %s", scale, regimeInWords(s.Regime))
	}
	if s.Skipped > 0 {
		row("skipped", "%d bad gradients never reached the weights; the log says why", s.Skipped)
	}
	for _, warning := range s.Warnings {
		row("warning", "%s", warning)
	}
	if s.StopReason != "" {
		row("ended early", "%s", s.StopReason)
	}
	fmt.Fprintf(&text, "\n%s, %s and %s are in %s\n", ReportFile, SummaryFile, LogFile, s.Folder)
	return text.String()
}

func regimeInWords(regime string) string {
	if regime == "" || regime == signals.RegimeUndetermined {
		return "regime undetermined"
	}
	return regime + "-dominated"
}
