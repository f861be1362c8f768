package loop

import (
	"errors"
	"fmt"

	"github.com/estune/estune/pkg/chain"
)

// beginAverage pushes the weights. Until Average, the lead is held less the weights, so that adding the new ones brings in
// the update and nothing else.
func (t *Tuner[T]) beginAverage(weights []T, d *chain.Decision) {
	k := &t.kept
	if d.GoBack || !d.Skip && !d.Average.IsSet() {
		k.Lead = nil
	}
	if !d.Average.IsSet() {
		return
	}
	k.Lead, k.Fade = sized(k.Lead, len(weights)), d.Average.Fade
	push := T(d.Average.Push)
	for i, lead := range k.Lead {
		weights[i] += push * lead
		k.Lead[i] = lead - weights[i]
	}
}

// Average takes an update into the average. A loop that has set Options.Averages calls it straight after each update, before
// anything else changes the weights. It does nothing if the decision had no Average.
func (t *Tuner[T]) Average(weights []T) error {
	k := &t.kept
	if k.Fade == 0 {
		return nil
	}
	if len(weights) != len(k.Lead) {
		return fmt.Errorf("there are %d weights, and there were %d at the step", len(weights), len(k.Lead))
	}
	kept := T(1 - k.Fade)
	for i, weight := range weights {
		k.Lead[i] = kept * (k.Lead[i] + weight)
	}
	k.Fade = 0
	return nil
}

var errNotAveraged = errors.New("the last update was not followed by a call of Average, which Options.Averages needs")
