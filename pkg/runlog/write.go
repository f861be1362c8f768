package runlog

import (
	"strconv"
	"unsafe"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
)

// StepEvent is the name under which a step is logged.
func StepEvent(in *chain.Input) string {
	if in.Decision.Skip {
		return EventSkippedStep
	}
	return EventStep
}

// StepFields adds what was decided in a step to e: the counts, the loss, the decision and every known signal. It
// does not allocate. "step" counts from 1, and a skipped step has the number of the update that it failed to make.
func StepFields(e *zerolog.Event, in *chain.Input) *zerolog.Event {
	if !e.Enabled() {
		return e
	}
	o, d := &in.Observation, &in.Decision
	e.Int64("step", in.Step+1).Int64("samples", in.Samples+samplesUsed(in))
	if !o.NonFinite {
		number(e, "loss", o.Loss)
	}
	number(e, "step_size", d.StepSize)
	if d.WantedStepSize != d.StepSize {
		number(e, "wanted_step_size", d.WantedStepSize)
	}
	e.Int("batch_size", o.BatchSize).Int("next_batch_size", d.BatchSize)
	for reading := range in.Signals.All() {
		name := reading.Signal.Name()
		if escaped, ok := escapedSignals[name]; ok {
			name = escaped
		}
		if x, ok := reading.Number.Get(); ok {
			number(e, name, x)
		} else {
			e.Str(name, reading.Label)
		}
	}
	return addFields(e, unsafe.Pointer(d), decisionFields)
}

// ObservationFields adds what was measured in a step to e, at full precision. It does not allocate.
func ObservationFields(e *zerolog.Event, in *chain.Input) *zerolog.Event {
	if !e.Enabled() {
		return e
	}
	if in.Noise.IsKnown() {
		e.Dict("noise_sample", addFields(e.CreateDict(), unsafe.Pointer(&in.Noise), noiseFields))
	}
	return e.Dict("observation", addFields(e.CreateDict(), unsafe.Pointer(&in.Observation), observationFields))
}

func samplesUsed(in *chain.Input) int64 {
	if in.Decision.Skip {
		return 0
	}
	return int64(in.Observation.BatchSize)
}

// number does not use Event.Float64, which rounds if the program has set zerolog.FloatingPointPrecision.
func number(e *zerolog.Event, key string, x float64) {
	var digits [32]byte
	e.RawJSON(key, strconv.AppendFloat(digits[:0], x, 'g', -1, 64))
}

// namesByMeasure holds the names of every set of measurements, as Measure.Names allocates.
var namesByMeasure = func() [][]string {
	names := make([][]string, 1<<len((^chain.Measure(0)).Names()))
	for m := range names {
		names[m] = chain.Measure(m).Names()
	}
	return names
}()

func measureNames(m chain.Measure) []string { return namesByMeasure[int(m)&(len(namesByMeasure)-1)] }

// signalPrefix goes before the name of a signal that would otherwise hide one of a step's own fields.
const signalPrefix = "signal."

// escapedSignals has each name that a step's line uses: zerolog's, the pipe's "events", and its own.
var escapedSignals = func() map[string]string {
	escaped := map[string]string{}
	for _, name := range []string{"level", "time", "caller", "message", "error", "events", "event", "format", "chain"} {
		escaped[name] = signalPrefix + name
	}
	for name := range new(stepLine).targets() {
		escaped[name] = signalPrefix + name
	}
	return escaped
}()
