package runlog

import (
	"strconv"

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
		if isReserved(name) {
			name = escapedSignals[name]
		}
		value(e, name, reading.Number)
		text(e, name, reading.Label)
	}
	text(e, "step_rule", d.StepRule)
	text(e, "step_reason", d.StepReason)
	text(e, "batch_rule", d.BatchRule)
	text(e, "batch_reason", d.BatchReason)
	e.Strs("measure", measureNames(d.Measure))
	flag(e, "skip", d.Skip)
	flag(e, "keep", d.Keep)
	flag(e, "go_back", d.GoBack)
	flag(e, "stop", d.Stop)
	text(e, "stop_reason", d.StopReason)
	return e
}

// ObservationFields adds what was measured in a step to e, at full precision. It does not allocate.
func ObservationFields(e *zerolog.Event, in *chain.Input) *zerolog.Event {
	if !e.Enabled() {
		return e
	}
	if n := &in.Noise; n.IsKnown() {
		sample := e.CreateDict().Int("parts", n.Parts)
		number(sample, "loss", n.Loss)
		number(sample, "full_grad_norm_sq", n.FullGradNormSq)
		number(sample, "noise", n.Noise)
		e.Dict("noise_sample", sample)
	}
	return e.Dict("observation", observation(e.CreateDict(), &in.Observation))
}

func observation(e *zerolog.Event, o *chain.Observation) *zerolog.Event {
	number(e, "loss", o.Loss)
	e.Int("batch_size", o.BatchSize)
	number(e, "grad_norm_sq", o.GradNormSq)
	flag(e, "non_finite", o.NonFinite)
	value(e, "metric_grad_norm_sq", o.MetricGradNormSq)
	count(e, "parts", int64(o.Parts))
	value(e, "part_norm_sq", o.PartNormSq)
	value(e, "grad_variance", o.GradVariance)
	count(e, "population", int64(o.Population))
	value(e, "distance_sq", o.DistanceSq)
	value(e, "weight_norm_sq", o.WeightNormSq)
	if p := &o.Probe; *p != (chain.Probe{}) {
		probe := e.CreateDict()
		number(probe, "curvature", p.Curvature)
		number(probe, "step_norm_sq", p.StepNormSq)
		value(probe, "cross", p.Cross)
		value(probe, "difference_sq", p.DifferenceSq)
		e.Dict("probe", probe)
	}
	if opt := &o.Optimizer; *opt != (chain.Optimizer{}) {
		optimizer := e.CreateDict()
		number(optimizer, "momentum", opt.Momentum)
		number(optimizer, "dampening", opt.Dampening)
		flag(optimizer, "nesterov", opt.Nesterov)
		flag(optimizer, "preconditioned", opt.Preconditioned)
		if opt.Measured {
			flag(optimizer, "measured", true)
			number(optimizer, "steady_gain", opt.SteadyGain)
			number(optimizer, "alternating_gain", opt.AlternatingGain)
			number(optimizer, "trial_step", opt.TrialStep)
		}
		e.Dict("optimizer", optimizer)
	}
	value(e, "kept_loss", o.KeptLoss)
	flag(e, "can_go_back", o.CanGoBack)
	value(e, "own_step_size", o.OwnStepSize)
	count(e, "budget", o.Budget)
	flag(e, "fixed_batch", o.FixedBatch)
	count(e, "refused_batch", int64(o.RefusedBatch))
	return e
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

func value(e *zerolog.Event, key string, v chain.Value) {
	if x, ok := v.Get(); ok {
		number(e, key, x)
	}
}

func count(e *zerolog.Event, key string, n int64) {
	if n != 0 {
		e.Int64(key, n)
	}
}

func flag(e *zerolog.Event, key string, set bool) {
	if set {
		e.Bool(key, true)
	}
}

func text(e *zerolog.Event, key, s string) {
	if s != "" {
		e.Str(key, s)
	}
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

var escapedSignals = func() map[string]string {
	escaped := map[string]string{}
	for _, name := range []string{
		"level", "time", "caller", "message", "error", "event", "format", "chain", "step", "samples", "loss", "step_size",
		"wanted_step_size", "batch_size", "next_batch_size", "step_rule", "step_reason", "batch_rule", "batch_reason", "measure",
		"skip", "keep", "go_back", "stop", "stop_reason", "noise_sample", "observation", "events",
	} {
		escaped[name] = signalPrefix + name
	}
	return escaped
}()

func isReserved(name string) bool { return escapedSignals[name] != "" }
