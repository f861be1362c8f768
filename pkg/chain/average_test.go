package chain_test

import (
	"errors"
	"testing"

	"github.com/estune/estune/pkg/chain"
)

// averager gives its average once, and then fails.
type averager struct {
	role    chain.Role
	average chain.Average
}

func (a averager) Spec() chain.Spec { return chain.Spec{Name: "averager", Role: a.role} }

func (a averager) Step(in *chain.Input, out *chain.Output) error {
	if out.StepSize, out.Average = chain.Known(1), a.average; in.Step > 0 {
		return errors.New("broken")
	}
	return nil
}

func TestOnlyASoundAverageOfTheSchedulerCountsAndItOutlastsAFailure(t *testing.T) {
	sound := chain.Average{Push: 0.5, Fade: 0.1}
	for a, want := range map[averager]chain.Average{
		{chain.StepScheduler, sound}:                             sound,
		{chain.Limit, sound}:                                     {},
		{chain.StepScheduler, chain.Average{Push: 2, Fade: 0.1}}: {},
		{chain.StepScheduler, chain.Average{Push: 0.5}}:          {},
	} {
		c, err := chain.New(a)
		if err != nil {
			t.Fatal(err)
		}
		c.Warnings = nil
		for range 2 {
			d, err := c.Step(&chain.Observation{BatchSize: 1, CanAverage: true, Optimizer: chain.Optimizer{Momentum: 0.9}})
			if err != nil || d.Average != want || (c.Last().Update().Momentum == 0) != want.IsSet() {
				t.Errorf("%+v: the decision is %+v, and the error %v", a, d, err)
			}
		}
	}
}
