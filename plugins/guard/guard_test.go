package guard_test

import (
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
	"github.com/estune/estune/plugins/guard"
)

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
