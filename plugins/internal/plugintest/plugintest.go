// Package plugintest runs one plugin in a chain whose other signals a test gives.
package plugintest

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

// Batch is the batch size of an observation that names none.
const Batch = 8

// Signals holds the values of signals. Those that it lacks are unknown.
type Signals map[chain.Number]float64

// Rig is a chain around one plugin.
type Rig struct {
	*chain.Chain
	// Given is what the plugin reads.
	Given Signals
	// Events counts those so far by name.
	Events map[string]int

	t            *testing.T
	keep, goBack bool
}

// Func is a plugin that stands in for another.
type Func struct {
	Role     chain.Role
	Provides []chain.Signal
	Do       func(*chain.Input, *chain.Output)
}

// Spec implements chain.Plugin.
func (f Func) Spec() chain.Spec {
	return chain.Spec{Name: "fake " + string(f.Role), Role: f.Role, Provides: f.Provides}
}

// Step implements chain.Plugin.
func (f Func) Step(in *chain.Input, out *chain.Output) error {
	f.Do(in, out)
	return nil
}

// Must returns a plugin whose settings are sound.
func Must[P chain.Plugin](p P, err error) P {
	if err != nil {
		panic(err)
	}
	return p
}

// New builds the rig.
func New(t *testing.T, p chain.Plugin, others ...chain.Plugin) *Rig {
	t.Helper()
	r := &Rig{Given: Signals{}, Events: map[string]int{}, t: t}
	read := slices.Concat(p.Spec().Needs, p.Spec().Uses)
	provider := Func{Role: chain.Screen, Provides: read, Do: func(_ *chain.Input, out *chain.Output) {
		out.Outlook.MaxLoss = chain.Known(chain.MaxMagnitude)
		for _, s := range read {
			if x, ok := r.Given[s.(chain.Number)]; ok {
				out.Set(s.(chain.Number), x)
			} else {
				out.SetValue(s.(chain.Number), chain.Value{})
			}
		}
	}}
	supervisor := Func{Role: chain.Supervisor, Do: func(_ *chain.Input, out *chain.Output) {
		out.Keep, out.GoBack, r.keep, r.goBack = r.keep, r.goBack, false, false
	}}
	var err error
	if r.Chain, err = chain.New(append(others, p, provider, supervisor)...); err != nil {
		t.Fatal(err)
	}
	r.Warnings = nil
	return r
}

// Step makes one step, which must not fail.
func (r *Rig) Step(o chain.Observation) chain.Decision {
	r.t.Helper()
	o.BatchSize, o.CanGoBack = cmp.Or(o.BatchSize, Batch), true
	d, err := r.Chain.Step(&o)
	if err = cmp.Or(err, r.Err()); err != nil {
		r.t.Fatal(err)
	}
	for _, event := range r.Last().Events {
		r.Events[event.Name]++
	}
	return d
}

// Repeat makes the same step many times, and returns the last decision.
func (r *Rig) Repeat(times int, o chain.Observation) (d chain.Decision) {
	r.t.Helper()
	for range times {
		d = r.Step(o)
	}
	return d
}

// Keep makes a step on which the loop keeps its weights.
func (r *Rig) Keep(o chain.Observation) {
	r.keep = true
	r.Step(o)
}

// GoBack makes a step on which it goes back to them.
func (r *Rig) GoBack(o chain.Observation) {
	r.goBack = true
	r.Step(o)
}

// Number is a signal's latest value, or NaN if that is unknown.
func (r *Rig) Number(s chain.Number) float64 { return r.Last().Signals.Number(s).Or(math.NaN()) }

// Near fails the test unless got differs from want by at most that share of it.
func Near(t *testing.T, what string, got, want, share float64) {
	t.Helper()
	if !(math.Abs(got-want) <= share*math.Abs(want)) {
		t.Errorf("%s: got %g, want %g", what, got, want)
	}
}
