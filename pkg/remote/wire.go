package remote

import (
	"strings"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

// text makes s fit for protobuf, which refuses a whole message over one invalid byte.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

func encodeValue(v chain.Value) *float64 {
	if !v.IsKnown() {
		return nil
	}
	return new(v.Or(0))
}

func decodeValue(x *float64) chain.Value {
	if x == nil {
		return chain.Value{}
	}
	return chain.Known(*x)
}

func mapSlice[From, To any](from []From, convert func(From) To) []To {
	if len(from) == 0 {
		return nil
	}
	to := make([]To, len(from))
	for i, x := range from {
		to[i] = convert(x)
	}
	return to
}

func encodeSignal(s chain.Signal) *protocol.Signal {
	_, isLabel := s.(chain.Label)
	return &protocol.Signal{Name: s.Name(), IsLabel: isLabel}
}

func decodeSignal(s *protocol.Signal) chain.Signal {
	if s.GetIsLabel() {
		return chain.NewLabel(s.GetName())
	}
	return chain.NewNumber(s.GetName())
}

func encodeSpec(s chain.Spec) *protocol.Spec {
	return &protocol.Spec{
		Name: s.Name, Role: string(s.Role), Doc: s.Doc,
		Needs: mapSlice(s.Needs, encodeSignal), Uses: mapSlice(s.Uses, encodeSignal), Provides: mapSlice(s.Provides, encodeSignal),
		FirstMeasure: uint32(s.FirstMeasure), StateVersion: int64(s.StateVersion),
	}
}

func decodeSpec(s *protocol.Spec) chain.Spec {
	return chain.Spec{
		Name: s.Name, Role: chain.Role(s.Role), Doc: s.Doc,
		Needs: mapSlice(s.Needs, decodeSignal), Uses: mapSlice(s.Uses, decodeSignal), Provides: mapSlice(s.Provides, decodeSignal),
		FirstMeasure: chain.Measure(s.FirstMeasure), StateVersion: int(s.StateVersion),
	}
}

func encodeEvent(e chain.Event) *protocol.Event {
	return &protocol.Event{Name: text(e.Name), Plugin: text(e.Plugin), Message: text(e.Message)}
}

func decodeEvent(e *protocol.Event) chain.Event {
	return chain.Event{Name: e.GetName(), Plugin: e.GetPlugin(), Message: e.GetMessage()}
}

func encodeReading(r chain.Reading) *protocol.Reading {
	if _, isLabel := r.Signal.(chain.Label); isLabel {
		return &protocol.Reading{Name: r.Signal.Name(), Label: new(text(r.Label))}
	}
	return &protocol.Reading{Name: r.Signal.Name(), Number: encodeValue(r.Number)}
}

func decodeReading(r *protocol.Reading) chain.Reading {
	if r.Label != nil {
		return chain.Reading{Signal: chain.NewLabel(r.Name), Label: *r.Label}
	}
	return chain.Reading{Signal: chain.NewNumber(r.Name), Number: decodeValue(r.Number)}
}

func encodeOutput(out *chain.Output) *protocol.Output {
	m := &protocol.Output{
		StepSize: encodeValue(out.StepSize), BatchSize: int64(out.BatchSize), Skip: out.Skip, Stop: out.Stop, Keep: out.Keep, GoBack: out.GoBack,
		Reason: text(out.Reason), Measure: uint32(out.Measure), Events: mapSlice(out.Events, encodeEvent),
	}
	for r := range out.Readings() {
		m.Signals = append(m.Signals, encodeReading(r))
	}
	return m
}

func decodeOutput(m *protocol.Output, out *chain.Output) {
	out.StepSize, out.BatchSize, out.Skip, out.Stop = decodeValue(m.StepSize), int(m.BatchSize), m.Skip, m.Stop
	out.Keep, out.GoBack = m.Keep, m.GoBack
	out.Reason, out.Measure = m.Reason, chain.Measure(m.Measure)
	out.Events = append(out.Events, mapSlice(m.Events, decodeEvent)...)
	for _, encoded := range m.Signals {
		r := decodeReading(encoded)
		switch s := r.Signal.(type) {
		case chain.Number:
			out.SetValue(s, r.Number)
		case chain.Label:
			out.SetLabel(s, r.Label)
		}
	}
}
