package remote

import (
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

func encodeValue(v chain.Value) *float64 {
	if !v.IsKnown() {
		return nil
	}
	return new(v.Or(0))
}

func newSignal(name string, isLabel bool) chain.Signal {
	if isLabel {
		return chain.NewLabel(name)
	}
	return chain.NewNumber(name)
}

func encodeReading(r chain.Reading) *protocol.Reading {
	if _, isLabel := r.Signal.(chain.Label); isLabel {
		return &protocol.Reading{Name: r.Signal.Name(), Label: new(text(r.Label))}
	}
	return &protocol.Reading{Name: r.Signal.Name(), Number: encodeValue(r.Number)}
}

func decodeReading(m *protocol.Reading) chain.Reading {
	r := chain.Reading{Signal: newSignal(m.Name, m.Label != nil), Label: m.GetLabel()}
	if m.Number != nil {
		r.Number = chain.Known(*m.Number)
	}
	return r
}

// encodeInput copies all of in but the per-sample gradients and the signals that spec does not declare.
func encodeInput(in *chain.Input, spec *chain.Spec) *protocol.Input {
	m := mirror[*protocol.Input](in)
	for r := range in.Signals.All() {
		if spec.Role == chain.Sink || slices.Contains(spec.Needs, r.Signal) || slices.Contains(spec.Uses, r.Signal) ||
			slices.Contains(spec.Provides, r.Signal) {
			m.Signals = append(m.Signals, encodeReading(r))
		}
	}
	return m
}

func decodeInput(m *protocol.Input) *chain.Input {
	in := mirror[*chain.Input](m)
	for _, r := range m.Signals {
		in.Signals.Put(decodeReading(r))
	}
	return in
}

func encodeOutput(out *chain.Output) *protocol.Output {
	m := mirror[*protocol.Output](out)
	for r := range out.Readings() {
		m.Signals = append(m.Signals, encodeReading(r))
	}
	return m
}

// decodeOutput fills an empty Output.
func decodeOutput(m *protocol.Output, out *chain.Output) {
	mirrorInto(out, m)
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
