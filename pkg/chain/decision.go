package chain

// Decision tells the loop what to do with the gradient that it has just reported, and how to take the next.
type Decision struct {
	// StepSize is the learning rate for this update, in the optimizer's own units.
	StepSize float64 `json:"step_size"`
	// StepRule names the plugin that set or bound StepSize, and StepReason says why. Both are empty if the loop's
	// own step size stands.
	StepRule   string `json:"step_rule,omitzero"`
	StepReason string `json:"step_reason,omitzero"`
	// WantedStepSize is the step size before the limits.
	WantedStepSize float64 `json:"wanted_step_size"`
	// Average, for a loop that can average, says how this update is averaged. StepSize is then for its optimizer with no momentum.
	Average Average `json:"average,omitzero"`
	// BatchSize is the size that the scheduler BatchRule asks of the next batch, and BatchReason says why. If there is no
	// such scheduler, it repeats the size of this batch.
	BatchSize   int    `json:"batch_size"`
	BatchRule   string `json:"batch_rule,omitzero"`
	BatchReason string `json:"batch_reason,omitzero"`
	// Measure is what the next step should measure.
	Measure Measure `json:"measure"`
	// Skip tells the loop to leave the weights and the optimizer's state alone. A probe that was asked for still
	// refers to the last update that was made.
	Skip bool `json:"skip,omitzero"`
	// Keep tells a loop that can go back to copy its weights and its optimizer's state before this update, in place of
	// its last copy.
	Keep bool `json:"keep,omitzero"`
	// GoBack comes with Skip, and tells it to put that copy back. The next step has no probe.
	GoBack bool `json:"go_back,omitzero"`
	// Stop asks the loop to end the run after this step, and StopReason says why.
	Stop       bool   `json:"stop,omitzero"`
	StopReason string `json:"stop_reason,omitzero"`
}

// Limited reports whether a limit cut the step.
func (d Decision) Limited() bool { return d.StepSize < d.WantedStepSize }

// AsksForBatch reports whether a scheduler chose BatchSize.
func (d Decision) AsksForBatch() bool { return d.BatchRule != "" }
