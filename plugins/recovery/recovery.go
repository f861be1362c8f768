// Package recovery takes a run that has collapsed back to good weights, and lowers its step.
//
// A loss that leaps and stays high is only a suspicion, as the data or the loss may have changed. The plugin then asks
// for the loss of the same batches at the weights that the loop has kept. Only if those do far better has the run
// collapsed. A rise with no leap never counts: a policy gradient's loss rises as its policy improves.
package recovery

import (
	"fmt"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

// Name is the plugin's name in a chain.
const Name = "recovery"

const (
	// The weights are kept when the run has grown by 1/keepDivisor, within minKeepGap to maxKeepGap steps. Without clear
	// progress they may be worse than they look, so the gap is idleFactor times that, and 1/idleDivisor of the run.
	keepDivisor, minKeepGap, maxKeepGap = 8, 20, 1000
	idleFactor, idleDivisor             = 3, 10
	// A high loss is suspect once it has lasted patienceShare of the run, within minPatience to maxPatience steps, and a
	// severe one after severeSteps. An ordinary one takes away at least calming of the suspicion.
	patienceShare, minPatience, maxPatience = 0.04, 12, 200
	severeSteps, calming                    = 4, 0.1
	// The verdict rests on this many batches.
	comparisons = 3
	// The kept weights are still good if they show under keptShare of the rise.
	keptShare = 0.3
	// A shift may be a burst of bad batches that did harm. For probationSteps the copy stays, in case it passes.
	probationSteps = 100
	// A loop that cannot compare goes back after blindSteps in a row that are not finite.
	blindSteps = 30
)

// suspicion is the case against the present weights.
type suspicion struct {
	// Strength rises to 1 while the loss is high.
	Strength float64 `json:"strength"`
	HasLeapt bool    `json:"has_leapt"`
	// Of the batches that were Asked for their loss at the kept weights, so many have Answered, with these sums. On
	// Better of them the kept weights did clearly better.
	Asked    int     `json:"asked"`
	Answered int     `json:"answered"`
	Better   int     `json:"better"`
	Loss     float64 `json:"loss"`
	KeptLoss float64 `json:"kept_loss"`
}

type state struct {
	Watch     watch     `json:"watch"`
	Suspicion suspicion `json:"suspicion"`
	Ceiling   ceiling   `json:"ceiling"`
	Setback   setback   `json:"setback"`
	// The run was last good after KeptStep updates, when the watch stood at Kept. HasCopy says that the loop has the
	// weights of that step, and HasReturned that it has gone back to them. Compares says that it answers for their loss.
	KeptStep    int64 `json:"kept_step"`
	Kept        watch `json:"kept"`
	HasCopy     bool  `json:"has_copy"`
	HasReturned bool  `json:"has_returned"`
	Compares    bool  `json:"compares"`

	Probation  int `json:"probation"`
	Recoveries int `json:"recoveries"`
	// NonFinite counts such steps in a row. Overruled and Wanted are the guard's verdict and the step size before the
	// limits, as of the last update.
	NonFinite int     `json:"non_finite"`
	Overruled bool    `json:"overruled"`
	Wanted    float64 `json:"wanted"`
}

// Plugin is the supervisor.
type Plugin struct {
	chain.JSONState[state]
	acts bool
}

// New returns the supervisor. Unless it acts, it only reports a setback.
func New(acts bool) *Plugin { return &Plugin{acts: acts} }

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{
		Name: Name, Role: chain.Supervisor, Patient: true, StateVersion: 1,
		Doc:      "Takes a run that has collapsed back to good weights and a lower step, and warns of one that stays far above its best.",
		Uses:     []chain.Signal{signals.AutoStep, signals.WarmUp, signals.Decay, signals.Overruled},
		Provides: []chain.Signal{signals.Recoveries, signals.Setback},
	}
}

// Step implements chain.Plugin.
func (p *Plugin) Step(in *chain.Input, out *chain.Output) error {
	s := &p.State
	canGoBack := p.acts && in.Observation.CanGoBack
	s.HasCopy = s.HasCopy && canGoBack
	s.Compares = s.Compares || in.Observation.KeptLoss.IsKnown()
	s.Setback.add(in, &s.Watch)
	s.follow(in)
	wasOverruled, isHelpless := s.Overruled, false
	s.Overruled = in.Signals.Number(signals.Overruled).Or(0) == 1
	switch {
	case s.HasCopy && s.Overruled && !wasOverruled && in.Step > s.KeptStep && (in.IsEarly() || s.KeptStep == 0 || !s.Watch.hasImproved()):
		s.goBack(out, "the loop's own step size was far too high")
	case s.HasCopy && s.NonFinite == blindSteps && !s.HasReturned && !s.Compares:
		s.recover(in, out)
	case s.Suspicion.Strength >= 1:
		isHelpless = s.inquire(in, out)
	case in.Decision.Skip:
	case canGoBack && in.Observation.Late:
		out.Outlook.Wait = s.isTimeToKeep(in) // The weights that this loss speaks for are gone.
	case s.isTimeToKeep(in) || !s.HasCopy && canGoBack && s.Suspicion.Strength == 0:
		s.Watch.settle()
		s.KeptStep, s.Kept, s.HasCopy, s.HasReturned, out.Keep = in.Step, s.Watch, canGoBack, false, canGoBack
	}
	s.Setback.provide(in, out, &s.Watch, isHelpless)
	if !in.Decision.Skip && !out.GoBack {
		s.Ceiling.apply(in, out, s.Suspicion.Strength > 0)
		s.Wanted = in.Decision.WantedStepSize
	}
	return nil
}

// length is the run's in steps, as far as it is known.
func length(in *chain.Input) int64 {
	return max(in.Observation.Budget/int64(in.Observation.BatchSize), in.Step)
}

func (s *state) follow(in *chain.Input) {
	o, w, q := &in.Observation, &s.Watch, &s.Suspicion
	if s.NonFinite++; !o.NonFinite {
		s.NonFinite = 0
	}
	if q.Asked > 0 {
		return
	}
	s.Probation = max(0, s.Probation-1)
	if old := s.Kept.Good; s.Probation > 0 && !in.Decision.Skip && o.Loss-old.Level < keptShare*(w.Good.Level-old.Level) {
		// The rise has mostly passed, so what is left of it is judged by the old marks.
		steps, lowest := w.Steps, w.Lowest
		*w = s.Kept
		w.Steps, w.Lowest, w.Level, w.HasLeapt, q.HasLeapt = steps, lowest, o.Loss, true, true
	}
	patience := max(minPatience, min(maxPatience, patienceShare*float64(length(in))))
	switch {
	case w.Steps == 0:
	case o.NonFinite || w.isSevere(o.Loss, &w.Good):
		q.Strength += 1.0 / severeSteps
	case w.isHigh(o.Loss, &w.Good):
		q.Strength += 1 / patience
	default:
		q.Strength = max(0, min(q.Strength-1/patience, (1-calming)*q.Strength))
	}
	q.HasLeapt = q.Strength > 0 && (q.HasLeapt || o.NonFinite || w.isLeap(o.Loss))
	w.HasLeapt = w.HasLeapt || q.HasLeapt && q.Strength >= 1
	if !in.Decision.Skip {
		w.add(o.Loss)
	}
}

func (s *state) isTimeToKeep(in *chain.Input) bool {
	gap := max(minKeepGap, min(maxKeepGap, in.Step/keepDivisor))
	if !s.Watch.hasImproved() {
		gap = max(idleFactor*gap, min(maxKeepGap, length(in)/idleDivisor))
	}
	// The harm of a step size that is still rising may not show in the loss, and the guard may yet overrule it.
	isOnTrial := in.IsEarly() && in.Decision.WantedStepSize > s.Wanted && in.Signals.Number(signals.Overruled) == chain.Known(0)
	return in.Step-s.KeptStep >= gap && s.Suspicion.Strength == 0 && s.Probation == 0 && s.Watch.isCalm(in.Observation.Loss) && !isOnTrial
}

// inquire compares a few batches at the present and the kept weights, and acts on the verdict. It reports whether the
// loss is left high with no explanation, in a run that may never have an end at which to say so.
func (s *state) inquire(in *chain.Input, out *chain.Output) (isHelpless bool) {
	o, w, q := &in.Observation, &s.Watch, &s.Suspicion
	if kept, ok := o.KeptLoss.Get(); ok && q.Asked > 0 {
		q.Answered, q.Loss, q.KeptLoss = q.Answered+1, q.Loss+o.Loss, q.KeptLoss+kept
		if o.Loss-kept > w.Good.Margin/2 {
			q.Better++
		}
	}
	if s.HasCopy && q.HasLeapt && q.Answered < comparisons && q.Asked < 2*comparisons {
		if out.Measure = chain.MeasureKeptLoss; !o.Late || q.Asked == 0 { // Late steps ask in vain.
			q.Asked++
		}
		return false
	}
	defer func() { *q = suspicion{} }()
	if q.Answered == 0 {
		if !in.Decision.Skip {
			w.move(w.Level)
		}
		return q.HasLeapt || o.Budget == 0
	}
	loss := q.Loss / float64(q.Answered)
	rise, keptRise := loss-w.Good.Level, q.KeptLoss/float64(q.Answered)-w.Good.Level
	switch isKeptGood := keptRise < keptShare*rise; {
	case isKeptGood && q.Better == q.Answered && w.isFar(loss, &w.Good):
		s.recover(in, out)
	case loss >= chain.MaxMagnitude/comparisons:
		// The data is not finite, which is no level to take up.
	case !isKeptGood && keptRise > w.Good.Margin:
		if s.Probation == 0 {
			out.Emit("shift", "the loss has risen at earlier weights too, so the data or the loss has changed; it is taken as the new level")
		}
		s.Probation = probationSteps
		w.move(loss)
		w.Best = w.Good
	}
	return false
}

func (s *state) recover(in *chain.Input, out *chain.Output) {
	cause := fmt.Sprintf("training collapsed at a step size of %.3g", s.Ceiling.RecentPeak*shapeOf(in))
	s.Ceiling.lower(in.Step)
	s.goBack(out, cause)
}

func (s *state) goBack(out *chain.Output, cause string) {
	s.Recoveries, s.HasReturned = s.Recoveries+1, true
	s.Watch, s.Suspicion, s.NonFinite, s.Probation, s.Setback.HighShare = s.Kept, suspicion{}, 0, 0, 0
	out.GoBack, out.Reason = true, "the run goes back to earlier weights"
	out.Set(signals.Recoveries, float64(s.Recoveries))
	out.Emit(chain.EventRecovery, fmt.Sprintf("%s; the run goes back to its weights after %d updates, and on with a lower step", cause, s.KeptStep))
}
