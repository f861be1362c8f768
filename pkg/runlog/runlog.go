// Package runlog writes and reads run.jsonl, the log of a run: zerolog events, one a line, each with an "event" field.
//
// The logging plugin writes "step", "skipped_step" and the notices: changes of regime, batch and limit, and whatever
// the plugins emit. Commands add "start", "eval", "measurement" and "end". A "measurement" is what a noise study
// measures at one of its checkpoints; the name keeps it apart from the checkpoints that a run is resumed from.
package runlog

import (
	"encoding/json"
	"fmt"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
)

// Format is the version of the log. A Reader refuses later ones.
const Format = 1

// The events with fields of their own.
const (
	EventStart       = "start"
	EventStep        = "step"
	EventSkippedStep = "skipped_step"
	EventEval        = "eval"
	EventMeasurement = "measurement"
	EventEnd         = "end"
)

// The notices of the logging plugin.
const (
	EventRegimeChange  = "regime_change"
	EventBatchChange   = "batch_change"
	EventLimitBinding  = "limit_binding"
	EventLimitReleased = "limit_released"
)

// Start opens a run's log.
type Start struct {
	Name string `json:"name,omitzero"`
	// Settings describe the run to a person: model, data, optimizer and so on.
	Settings map[string]any `json:"settings,omitempty"`
	// Chain is the JSON from which the run's chain can be built again, for a replay.
	Chain json.RawMessage `json:"chain,omitempty"`
}

// Eval is an evaluation of the model after Step updates.
type Eval struct {
	Step      int64       `json:"step"`
	Samples   int64       `json:"samples"`
	TrainLoss chain.Value `json:"train_loss,omitzero"`
	TestLoss  chain.Value `json:"test_loss,omitzero"`
	// TestAccuracy is between 0 and 1.
	TestAccuracy chain.Value `json:"test_accuracy,omitzero"`
}

// Measurement holds the three quantities of the ES inequality, measured on the whole training set after Step updates.
type Measurement struct {
	Step    int64 `json:"step"`
	Samples int64 `json:"samples"`
	// BatchSize is the size of the batches behind GradSecondMoment.
	BatchSize        int         `json:"batch_size,omitzero"`
	Loss             float64     `json:"loss"`
	FullGradNormSq   float64     `json:"full_grad_norm_sq"`
	GradSecondMoment float64     `json:"grad_second_moment"`
	TestAccuracy     chain.Value `json:"test_accuracy,omitzero"`
	Fit
}

// Fit is the ES fit of the measurements so far, for their batch size, with 90% intervals.
type Fit struct {
	A     chain.Value `json:"A,omitzero"`
	ALow  chain.Value `json:"A_low,omitzero"`
	AHigh chain.Value `json:"A_high,omitzero"`
	B     chain.Value `json:"B,omitzero"`
	BLow  chain.Value `json:"B_low,omitzero"`
	BHigh chain.Value `json:"B_high,omitzero"`
	C     chain.Value `json:"C,omitzero"`
	CLow  chain.Value `json:"C_low,omitzero"`
	CHigh chain.Value `json:"C_high,omitzero"`
	FStar chain.Value `json:"f_star,omitzero"`
	// FittedSecondMoment and Envelope are the fit's value and upper bound for this GradSecondMoment.
	FittedSecondMoment chain.Value `json:"fitted_second_moment,omitzero"`
	Envelope           chain.Value `json:"envelope,omitzero"`
	NoiseScale         chain.Value `json:"noise_scale,omitzero"`
	Regime             string      `json:"regime,omitzero"`
	// Shares holds the share of the noise that each regime's term has.
	Shares map[string]es.Range `json:"shares,omitempty"`
}

// End closes the log of a run that finished.
type End struct {
	Step    int64   `json:"step"`
	Samples int64   `json:"samples"`
	Seconds float64 `json:"seconds"`
	// Reason says why the run ended before its budget, if it did.
	Reason string `json:"reason,omitzero"`
}

// Log writes the event, with the log's format.
func (s Start) Log(logger *zerolog.Logger) error {
	return logFields(logger, EventStart, struct {
		Format int `json:"format"`
		Start
	}{Format, s})
}

// Log writes the event. It fails if a number is not finite.
func (e Eval) Log(logger *zerolog.Logger) error { return logFields(logger, EventEval, e) }

// Log writes the event. It fails if a number is not finite.
func (m Measurement) Log(logger *zerolog.Logger) error { return logFields(logger, EventMeasurement, m) }

// Log writes the event.
func (e End) Log(logger *zerolog.Logger) error { return logFields(logger, EventEnd, e) }

// logFields writes the JSON fields of a struct as one event.
func logFields(logger *zerolog.Logger, event string, fields any) error {
	object, err := json.Marshal(fields)
	if err != nil {
		return fmt.Errorf("logging the %s event: %w", event, err)
	}
	e := logger.Info().Str("event", event)
	Members(object, func(key, value []byte) { e.RawJSON(string(key), value) })
	e.Send()
	return nil
}
