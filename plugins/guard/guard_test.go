package guard_test

import (
	"cmp"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/guard"
	"github.com/estune/estune/plugins/internal/plugintest"
)

// stretch is some steps at one rate of the loop's own. The supported step is 1 unless it is given.
type stretch struct {
	steps                int
	own, supported, loss float64
}

// play returns the last decision. The automatic step is 0.1 after its warm-up and decay, and the loss's spread is 0.1.
func play(t *testing.T, length int64, stretches ...stretch) (r *plugintest.Rig, d chain.Decision) {
	r = plugintest.New(t, guard.New())
	for _, s := range stretches {
		r.Given = plugintest.Signals{
			signals.AutoStep: 0.4, signals.WarmUp: 0.5, signals.Decay: 0.5,
			signals.SupportedStep: cmp.Or(s.supported, 1), signals.LossMean: s.loss, signals.LossSpread: 0.1,
		}
		d = r.Repeat(s.steps, chain.Observation{OwnStepSize: chain.Known(s.own), Budget: plugintest.Batch * length})
	}
	return r, d
}

func TestTheVerdicts(t *testing.T) {
	// A loss of 10 falls to 0, and after so many steps rises for four.
	rise := func(own float64, after int, to float64) []stretch {
		return []stretch{{1, own, 1, 10}, {after, own, 1, 0}, {4, own, 1, to}}
	}
	for name, c := range map[string]struct {
		length    int64
		stretches []stretch
		// want is the last step size.
		want     float64
		warnings int
	}{
		"under 24 times the supported step":  {0, []stretch{{100, 23, 1, 0}}, 23, 0},
		"over it, from the first step":       {0, []stretch{{1, 25, 1, 0}}, 0.1, 0},
		"which is final after ten":           {0, []stretch{{11, 25, 1, 0}, {50, 25, 100, 0}}, 0.1, 1},
		"and until then is taken back":       {0, []stretch{{2, 25, 1, 0}, {50, 25, 100, 0}}, 25, 0},
		"if the rate is under 10 times":      {0, []stretch{{2, 25, 1, 0}, {50, 25, 2.4, 0}}, 0.1, 1},
		"a later verdict is final at once":   {0, []stretch{{4, 1, 1, 0}, {1, 25, 1, 0}, {50, 25, 100, 0}}, 0.1, 1},
		"one poor estimate is smoothed":      {0, []stretch{{20, 10, 1, 0}, {1, 10, 0.05, 0}}, 10, 0},
		"a rate borne for 30 steps stands":   {0, []stretch{{30, 20, 1, 0}, {50, 29, 0.01, 0}}, 29, 0},
		"one borne for 20 does not":          {0, []stretch{{20, 20, 1, 0}, {50, 20, 0.01, 0}}, 0.1, 1},
		"nor a new peak after 20":            {0, []stretch{{50, 1, 1, 0}, {20, 20, 1, 0}, {50, 20, 0.01, 0}}, 0.1, 1},
		"nor a rate far above the borne one": {0, []stretch{{30, 20, 1, 0}, {50, 31, 1, 0}}, 0.1, 1},
		"nor one that was overruled":         {0, []stretch{{1, 200, 1, 0}, {50, 5, 1, 0}, {1, 100, 1, 0}}, 0.1, 1},
		"the loop's own decay is followed":   {0, []stretch{{20, 1000, 1, 0}, {1, 100, 1, 0}}, 0.4 * 0.5 * 0.2, 1},
		"harm at over 7 times":               {0, rise(8, 50, 2.1), 0.1, 1},
		"harm at under 7 times":              {0, rise(6, 50, 9), 6, 0},
		"under a fifth of the progress":      {0, rise(8, 50, 2.04), 8, 0},
		"harm in the first third":            {3000, rise(8, 900, 9), 0.1, 1},
		"a rise after it":                    {3000, rise(8, 1000, 9), 8, 0},
		"or after 300 steps of an open run":  {0, rise(8, 300, 9), 8, 0},
		"brief rises":                        {0, []stretch{{1, 8, 1, 10}, {9, 8, 1, 0}, {3, 8, 1, 9}, {1, 8, 1, 0}, {3, 8, 1, 9}}, 8, 0},
		"a rise with no progress before it":  {0, []stretch{{1, 8, 1, 0.1}, {50, 8, 1, 0}, {50, 8, 1, 9}}, 8, 0},
		"the automatic step itself":          {0, []stretch{{50, 0.1, 1e-9, 0}}, 0.1, 0},
	} {
		r, d := play(t, c.length, c.stretches...)
		plugintest.Near(t, name, d.StepSize, c.want, 1e-12)
		if r.Events[chain.EventOverruled] != c.warnings || (r.Number(signals.Overruled) == 1) != d.Limited() {
			t.Errorf("%s: the events are %v, and the signal %g", name, r.Events, r.Number(signals.Overruled))
		}
	}
}

func TestAVerdictOutlastsGoingBack(t *testing.T) {
	r, _ := play(t, 0, stretch{20, 1, 1, 0})
	r.Keep(chain.Observation{OwnStepSize: chain.Known(1)})
	r.GoBack(chain.Observation{OwnStepSize: chain.Known(25)})
	plugintest.Near(t, "the step", r.Step(chain.Observation{OwnStepSize: chain.Known(20)}).StepSize, 0.1, 1e-12)
}

func TestNothingIsJudgedWithoutAnAutomaticStep(t *testing.T) {
	if d := plugintest.New(t, guard.New()).Repeat(20, chain.Observation{OwnStepSize: chain.Known(1e9)}); d.Limited() {
		t.Errorf("got %+v", d)
	}
}

func TestARateThatVersion1LetStandIsNotJudgedAgain(t *testing.T) {
	for state, isKept := range map[string]bool{`{"peak":0.1,"replaced":false}`: true, `{"peak":0.1,"replaced":true}`: false} {
		p, in, out := guard.New(), chain.Input{Step: 500, Decision: chain.Decision{WantedStepSize: 0.1}}, chain.Output{}
		in.Signals.Put(chain.Reading{Signal: signals.AutoStep, Number: chain.Known(1e-4)})
		if err := p.Restore(1, []byte(state)); err != nil {
			t.Fatal(err)
		}
		if err := p.Step(&in, &out); err != nil || (out.StepSize.Or(0) >= 0.1) != isKept {
			t.Errorf("from %s the limit is %v, with the error %v", state, out.StepSize, err)
		}
	}
}
