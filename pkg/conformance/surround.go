package conformance

import (
	"math"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

// surround builds a chain around the plugin. Closing it closes all the others.
func (s *Subject) surround(subject chain.Plugin) (c *chain.Chain, err error) {
	var others []chain.Plugin
	if s.Others != nil {
		if others, err = s.Others(); err != nil {
			return nil, err
		}
	}
	plugins := []chain.Plugin{subject}
	for _, other := range others {
		if replaces(subject.Spec(), other.Spec()) {
			_ = closePlugin(other)
		} else {
			plugins = append(plugins, other)
		}
	}
	if c, err = chain.New(append(plugins, newStandIn(plugins))...); err != nil {
		for _, p := range plugins {
			_ = closePlugin(p)
		}
		return nil, err
	}
	c.Warnings = nil
	return c, nil
}

func replaces(subject, other chain.Spec) bool {
	isSole := subject.Role == chain.StepScheduler || subject.Role == chain.BatchScheduler || subject.Role == chain.Supervisor
	return subject.Name == other.Name || isSole && subject.Role == other.Role ||
		slices.ContainsFunc(subject.Provides, func(s chain.Signal) bool { return slices.Contains(other.Provides, s) })
}

// standIn provides the signals that the others read and none provides. They start unknown, and then drift.
type standIn struct{ signals []chain.Signal }

func newStandIn(plugins []chain.Plugin) *standIn {
	var provided, missing []chain.Signal
	for _, p := range plugins {
		provided = append(provided, p.Spec().Provides...)
	}
	for _, p := range plugins {
		for _, s := range slices.Concat(p.Spec().Needs, p.Spec().Uses) {
			if !slices.Contains(provided, s) && !slices.Contains(missing, s) {
				missing = append(missing, s)
			}
		}
	}
	return &standIn{missing}
}

func (s *standIn) Spec() chain.Spec {
	return chain.Spec{Name: "conformance", Role: chain.Screen, Provides: s.signals}
}

func (s *standIn) Step(in *chain.Input, out *chain.Output) error {
	if in.Step < 5 {
		return nil
	}
	for i, signal := range s.signals {
		switch signal := signal.(type) {
		case chain.Number:
			out.Set(signal, math.Exp(2+2*math.Sin(float64(in.Step)/40+float64(i))))
		case chain.Label:
			out.SetLabel(signal, []string{"one", "other"}[in.Step/100%2])
		}
	}
	return nil
}
