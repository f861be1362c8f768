package recovery

import (
	"fmt"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// A run is set back if mostShare of its recent losses are high, or someShare are and their mean is severe.
// Before its end, it must have been so for lastingSteps.
const mostShare, someShare, lastingSteps = 0.6, 0.2, 30

// setback tells the user, once, of a loss that stays far above its best.
type setback struct {
	HighShare float64 `json:"high_share"`
	// Helpless counts the steps of a setback since it was found that nothing can be done.
	Helpless int `json:"helpless"`
	// Seen counts the samples of skipped steps too, as most loops do.
	Seen int64 `json:"seen"`
	Said bool  `json:"said"`
}

func (s *setback) add(in *chain.Input, w *watch) {
	o, high := &in.Observation, 0.0
	if w.Steps > 0 && (o.NonFinite || w.isFar(o.Loss, &w.Best)) {
		high = 1
	}
	s.HighShare += (high - s.HighShare) / levelWindow
	s.Seen = max(s.Seen, in.Samples) + int64(o.BatchSize)
}

// provide speaks at the end of the run, or before it if the loss is high and nothing more can be done.
func (s *setback) provide(in *chain.Input, out *chain.Output, w *watch, isHelpless bool) {
	// A slow return to the starting level is how the loss of a policy or a discriminator is meant to go.
	isSevere := in.Observation.NonFinite || w.isSevere(w.Level, &w.Best)
	isOminous := w.HasLeapt || w.Level > w.Best.Start+w.Best.Margin+w.Spread
	if s.HighShare < someShare || !isSevere && (s.HighShare < mostShare || !isOminous) {
		s.Helpless = 0
		out.SetValue(signals.Setback, chain.Value{})
		return
	}
	out.Set(signals.Setback, max(0, w.Level-w.Best.Level))
	isEnd := in.Observation.Budget > 0 && s.Seen >= in.Observation.Budget
	if isHelpless || s.Helpless > 0 {
		s.Helpless = min(s.Helpless+1, lastingSteps)
	}
	if s.Said || !isEnd && s.Helpless < lastingSteps {
		return
	}
	s.Said = true
	verb, loss := "stays", fmt.Sprintf("about %.3g", w.Level)
	if isEnd {
		verb = "ends"
	}
	if o := &in.Observation; o.NonFinite {
		loss = "not finite"
	} else if in.Decision.Skip {
		loss = fmt.Sprintf("about %.3g", o.Loss)
	}
	out.Emit(chain.EventSetback, fmt.Sprintf("the run %s far above its best: its loss was about %.3g, and is %s", verb, w.Best.Level, loss))
}
