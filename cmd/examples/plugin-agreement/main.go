// Command plugin-agreement is an estune plugin that looks at per-sample gradients. It reports how well their
// directions agree, and warns when one sample outweighs the rest of its batch, as a corrupt input or label does.
package main

import (
	"fmt"
	"math"

	"gonum.org/v1/gonum/floats"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote"
)

func main() { remote.Serve(newMonitor) }

type settings struct {
	Interval int64   `json:"interval" doc:"The steps between two looks at the per-sample gradients. Default 50."`
	Outlier  float64 `json:"outlier" doc:"A gradient this many times as long as any other of its batch is reported. Default 10."`
}

// agreement is the recent mean cosine between two samples' gradients: 1 if all pull the same way, 0 if unrelated.
var agreement = chain.NewNumber("grad_agreement")

type state struct {
	Looks     int     `json:"looks"`
	Agreement float64 `json:"agreement"`
	// Warned says that the loop is known not to supply per-sample gradients.
	Warned bool `json:"warned"`
}

type monitor struct {
	chain.JSONState[state]
	settings
}

func newMonitor(s settings) (*monitor, error) {
	if s.Interval == 0 {
		s.Interval = 50
	}
	if s.Outlier == 0 {
		s.Outlier = 10
	}
	if s.Interval < 1 {
		return nil, fmt.Errorf("interval is %d; it must be at least 1", s.Interval)
	}
	if s.Outlier <= 1 {
		return nil, fmt.Errorf("outlier is %g; it must be above 1", s.Outlier)
	}
	return &monitor{settings: s}, nil
}

func (*monitor) Spec() chain.Spec {
	return chain.Spec{
		Name: "agreement", Role: chain.Monitor, StateVersion: 1,
		Doc:      "Reports how well the samples' gradients agree, and any sample that outweighs its batch.",
		Provides: []chain.Signal{agreement}, FirstMeasure: chain.MeasureSampleGrads,
	}
}

func (m *monitor) Step(in *chain.Input, out *chain.Output) error {
	if (in.Step+1)%m.Interval == 0 {
		out.Measure = chain.MeasureSampleGrads
	}
	switch grads := in.Observation.SampleGrads; {
	case in.Step%m.Interval != 0:
	case len(grads) > 0:
		m.look(grads, out)
	case !m.State.Warned:
		m.State.Warned = true
		out.Emit(chain.EventUnavailable, "gradient agreement needs per-sample gradients, and this step has none")
	}
	return nil
}

func (m *monitor) look(grads [][]float64, out *chain.Output) {
	var (
		directions         = make([]float64, len(grads[0]))
		n, longest, second float64
		culprit            int
	)
	for i, grad := range grads {
		length := floats.Norm(grad, 2)
		if math.IsNaN(length) || math.IsInf(length, 0) || math.IsInf(1/length, 0) {
			continue // It has no direction that can be computed.
		}
		floats.AddScaled(directions, 1/length, grad)
		n++
		if second = max(second, min(length, longest)); length > longest {
			longest, culprit = length, i
		}
	}
	if n < 2 {
		return
	}
	// For unit vectors, ‖Σuᵢ‖² = n + Σ_{i≠j} cos(uᵢ, uⱼ).
	cosine := (floats.Dot(directions, directions) - n) / (n * (n - 1))
	s := &m.State
	s.Looks = min(s.Looks+1, 5)
	s.Agreement += (cosine - s.Agreement) / float64(s.Looks)
	out.Set(agreement, s.Agreement)
	if longest > m.Outlier*second {
		out.Emit("outlier", fmt.Sprintf("sample %d of this batch has a gradient %.3g times as long as any other", culprit+1, longest/second))
	}
}
