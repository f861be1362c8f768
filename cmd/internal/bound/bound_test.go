package bound_test

import (
	"encoding/json"
	"io"
	"math"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"pgregory.net/rapid"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/bound"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es/estest"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/pkg/signals"
)

func TestALogsBoundIsAboveItsTrueGradientAndNotFar(t *testing.T) {
	for _, optimizer := range []chain.Optimizer{{}, {Momentum: 0.9}} {
		var log strings.Builder
		c, err := recipe.New(recipe.Options{Mode: recipe.Monitor, Logger: new(zerolog.New(&log))})
		if err != nil {
			t.Fatal(err)
		}
		p, meanGrad := estest.New(1), 0.0
		for range 1000 {
			_, exact := p.Exact()
			meanGrad += exact / 1000
			o, grad := p.Observe(32, c.Measure())
			o.OwnStepSize, o.Optimizer = chain.Known(0.05), optimizer
			if _, err := c.Step(&o); err != nil {
				t.Fatal(err)
			}
			p.Update(0.05, grad)
		}
		a, err := bound.Ask(bound.Request{}, strings.NewReader(log.String()))
		if err != nil {
			t.Fatal(err)
		}
		if optimizer.Momentum > 0 {
			if a.Run.Observed.IsKnown() || !strings.Contains(a.Run.Inapplicable, "plain SGD") {
				t.Errorf("with momentum: %+v", *a.Run)
			}
			continue
		}
		if got := a.Run.Observed.Or(0); got < meanGrad/2 || got > 3*meanGrad || got < a.Run.SmallestGrad.Or(got+1) {
			t.Errorf("%+v, against a mean ‖∇f‖² of %g", *a.Run, meanGrad)
		}
		if want := c.Last().Signals.Number(signals.StepCap).Or(0); math.Abs(a.StepCap.Or(0)/want-1) > 1e-5 || a.Steps != 1000 {
			t.Errorf("%d steps, cap %v; the run's was %g", a.Steps, a.StepCap, want)
		}
	}
}

func TestAnyNumbersGiveAnAnswerOrAnError(t *testing.T) {
	number := rapid.Ptr(rapid.SampledFrom([]float64{0, 1e-300, 0.5, 3, 1e300, -1, math.Inf(1), math.NaN()}), true)
	rapid.Check(t, func(t *rapid.T) {
		a, err := bound.Ask(bound.Request{
			L: number.Draw(t, "L"), A: number.Draw(t, "A"), B: number.Draw(t, "B"), C: number.Draw(t, "C"),
			Gap: number.Draw(t, "gap"), Schedule: schedule.Constant, StepSize: rapid.SampledFrom([]float64{0, 0.1}).Draw(t, "step"),
		}, nil)
		if err != nil {
			return
		}
		if _, err := json.Marshal(a); err != nil || a.WriteText(io.Discard) != nil || a.Schedules[0].Bound.Or(0) < 0 {
			t.Fatalf("%+v: %v", a, err)
		}
	})
}
