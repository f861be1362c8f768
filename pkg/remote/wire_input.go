package remote

import (
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

// encodeInput copies all of in but the per-sample gradients and the signals that spec does not declare.
func encodeInput(in *chain.Input, spec *chain.Spec) *protocol.Input {
	d, n := &in.Decision, &in.Noise
	m := &protocol.Input{
		Step: in.Step, Samples: in.Samples, Requested: uint32(in.Requested),
		Observation: encodeObservation(&in.Observation),
		Decision: &protocol.Decision{
			StepSize: d.StepSize, StepRule: text(d.StepRule), StepReason: text(d.StepReason), WantedStepSize: d.WantedStepSize,
			BatchSize: int64(d.BatchSize), BatchRule: text(d.BatchRule), BatchReason: text(d.BatchReason), Measure: uint32(d.Measure),
			Skip: d.Skip, Keep: d.Keep, GoBack: d.GoBack, Stop: d.Stop, StopReason: text(d.StopReason),
		},
		Events: mapSlice(in.Events, encodeEvent),
	}
	if *n != (chain.NoiseSample{}) {
		m.Noise = &protocol.NoiseSample{Parts: int64(n.Parts), Loss: n.Loss, FullGradNormSq: n.FullGradNormSq, Noise: n.Noise}
	}
	for r := range in.Signals.All() {
		if spec.Role == chain.Sink || slices.Contains(spec.Needs, r.Signal) || slices.Contains(spec.Uses, r.Signal) ||
			slices.Contains(spec.Provides, r.Signal) {
			m.Signals = append(m.Signals, encodeReading(r))
		}
	}
	return m
}

func encodeObservation(o *chain.Observation) *protocol.Observation {
	m := &protocol.Observation{
		Loss: o.Loss, BatchSize: int64(o.BatchSize), GradNormSq: o.GradNormSq, NonFinite: o.NonFinite,
		MetricGradNormSq: encodeValue(o.MetricGradNormSq),
		Parts:            int64(o.Parts), PartNormSq: encodeValue(o.PartNormSq), GradVariance: encodeValue(o.GradVariance),
		Population: int64(o.Population), DistanceSq: encodeValue(o.DistanceSq), WeightNormSq: encodeValue(o.WeightNormSq),
		OwnStepSize: encodeValue(o.OwnStepSize), Budget: o.Budget, FixedBatch: o.FixedBatch, RefusedBatch: int64(o.RefusedBatch),
		KeptLoss: encodeValue(o.KeptLoss), CanGoBack: o.CanGoBack,
	}
	if p := o.Probe; p != (chain.Probe{}) {
		m.Probe = &protocol.Probe{
			Curvature: p.Curvature, StepNormSq: p.StepNormSq, Cross: encodeValue(p.Cross), DifferenceSq: encodeValue(p.DifferenceSq),
		}
	}
	if p := o.Optimizer; p != (chain.Optimizer{}) {
		m.Optimizer = &protocol.Optimizer{Momentum: p.Momentum, Dampening: p.Dampening, Nesterov: p.Nesterov, Preconditioned: p.Preconditioned,
			Measured: p.Measured, SteadyGain: p.SteadyGain, AlternatingGain: p.AlternatingGain, TrialStep: p.TrialStep}
	}
	return m
}

// inputDecoder rebuilds each step's Input in the same memory.
type inputDecoder struct {
	in chain.Input
	// onBoard lists the signals of the last step, in order.
	onBoard []chain.Signal
}

func (dec *inputDecoder) decode(m *protocol.Input) *chain.Input {
	in, d, n := &dec.in, m.GetDecision(), m.GetNoise()
	in.Step, in.Samples, in.Requested = m.Step, m.Samples, chain.Measure(m.Requested)
	in.Observation = decodeObservation(m.Observation)
	in.Noise = chain.NoiseSample{Parts: int(n.GetParts()), Loss: n.GetLoss(), FullGradNormSq: n.GetFullGradNormSq(), Noise: n.GetNoise()}
	in.Decision = chain.Decision{
		StepSize: d.GetStepSize(), StepRule: d.GetStepRule(), StepReason: d.GetStepReason(), WantedStepSize: d.GetWantedStepSize(),
		BatchSize: int(d.GetBatchSize()), BatchRule: d.GetBatchRule(), BatchReason: d.GetBatchReason(), Measure: chain.Measure(d.GetMeasure()),
		Skip: d.GetSkip(), Keep: d.GetKeep(), GoBack: d.GetGoBack(), Stop: d.GetStop(), StopReason: d.GetStopReason(),
	}
	in.Events = mapSlice(m.Events, decodeEvent)
	if !slices.EqualFunc(dec.onBoard, m.Signals, func(s chain.Signal, r *protocol.Reading) bool { return s.Name() == r.Name }) {
		in.Signals = chain.Board{}
		dec.onBoard = mapSlice(m.Signals, func(r *protocol.Reading) chain.Signal { return decodeReading(r).Signal })
	}
	for i, r := range m.Signals {
		in.Signals.Put(chain.Reading{Signal: dec.onBoard[i], Number: decodeValue(r.Number), Label: r.GetLabel()})
	}
	return in
}

func decodeObservation(m *protocol.Observation) chain.Observation {
	if m == nil {
		return chain.Observation{}
	}
	o := chain.Observation{
		Loss: m.Loss, BatchSize: int(m.BatchSize), GradNormSq: m.GradNormSq, NonFinite: m.NonFinite,
		MetricGradNormSq: decodeValue(m.MetricGradNormSq),
		Parts:            int(m.Parts), PartNormSq: decodeValue(m.PartNormSq), GradVariance: decodeValue(m.GradVariance),
		Population: int(m.Population), DistanceSq: decodeValue(m.DistanceSq), WeightNormSq: decodeValue(m.WeightNormSq),
		OwnStepSize: decodeValue(m.OwnStepSize), Budget: m.Budget, FixedBatch: m.FixedBatch, RefusedBatch: int(m.RefusedBatch),
		KeptLoss: decodeValue(m.KeptLoss), CanGoBack: m.CanGoBack,
	}
	if p := m.Probe; p != nil {
		o.Probe = chain.Probe{
			Curvature: p.Curvature, StepNormSq: p.StepNormSq, Cross: decodeValue(p.Cross), DifferenceSq: decodeValue(p.DifferenceSq),
		}
	}
	if p := m.Optimizer; p != nil {
		o.Optimizer = chain.Optimizer{Momentum: p.Momentum, Dampening: p.Dampening, Nesterov: p.Nesterov, Preconditioned: p.Preconditioned,
			Measured: p.Measured, SteadyGain: p.SteadyGain, AlternatingGain: p.AlternatingGain, TrialStep: p.TrialStep}
	}
	return o
}
