package chain_test

import (
	"testing"

	"github.com/estune/estune/pkg/chain"
)

type fake struct {
	chain.JSONState[int]
	spec chain.Spec
	step func(*chain.Input, *chain.Output) error
}

func (f *fake) Spec() chain.Spec { return f.spec }

func (f *fake) Step(in *chain.Input, out *chain.Output) error {
	f.State++
	if f.step == nil {
		return nil
	}
	return f.step(in, out)
}

func plugin(name string, role chain.Role, step func(*chain.Input, *chain.Output)) *fake {
	f := &fake{spec: chain.Spec{Name: name, Role: role}}
	if step != nil {
		f.step = func(in *chain.Input, out *chain.Output) error { step(in, out); return nil }
	}
	return f
}

func (f *fake) needs(signals ...chain.Signal) *fake    { f.spec.Needs = signals; return f }
func (f *fake) provides(signals ...chain.Signal) *fake { f.spec.Provides = signals; return f }

func stepOf(size float64) func(*chain.Input, *chain.Output) {
	return func(_ *chain.Input, out *chain.Output) { out.StepSize, out.Reason = chain.Known(size), "because" }
}

func build(t *testing.T, plugins ...chain.Plugin) *chain.Chain {
	t.Helper()
	c, err := chain.New(plugins...)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

var ordinary = chain.Observation{Loss: 1, BatchSize: 8, GradNormSq: 2}

func step(t *testing.T, c *chain.Chain, o chain.Observation) chain.Decision {
	t.Helper()
	d, err := c.Step(&o)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

// recorder is a sink that keeps every event.
func recorder(events *[]chain.Event) *fake {
	return plugin("recorder", chain.Sink, func(in *chain.Input, _ *chain.Output) { *events = append(*events, in.Events...) })
}
