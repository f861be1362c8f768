package recovery

import "math"

const (
	levelWindow, spreadWindow = 8, 30
	// A loss is high if it gives up lateShare of the progress since earlySteps, and wholeShare of all progress. The
	// second is smaller, as the first steps may remove a loss that dwarfs the rest.
	earlySteps, lateShare, wholeShare = 25, 0.5, 0.15
	// It must also clear the noise, by noiseSpreads.
	noiseSpreads = 1.5
	// A severe loss is severeRatio times as far up, by the noise of the good times.
	severeRatio = 10
	// A leap is leapSpreads above the level.
	leapSpreads = 6
)

// mark is what the loss was when the run was good.
type mark struct {
	Level  float64 `json:"level"`
	Spread float64 `json:"spread"`
	// Margin is the rise that counts as a setback, noise aside.
	Margin float64 `json:"margin"`
	// Start is the level at which the run began.
	Start float64 `json:"start"`
}

func (m *mark) hasProgress() bool { return m.Margin > m.Spread/2 }

// watch follows the loss.
type watch struct {
	Steps float64 `json:"steps"`
	// Level and Spread are the loss's recent mean, and its mean distance from that.
	Level  float64 `json:"level"`
	Spread float64 `json:"spread"`
	// First and Early are the level at the start and after earlySteps.
	First  float64 `json:"first"`
	Early  float64 `json:"early"`
	Lowest float64 `json:"lowest"`
	// Good is of the kept weights. Best is the same, but stays where it was after a rise that has no explanation.
	Good mark `json:"good"`
	Best mark `json:"best"`
	// HasLeapt says that the loss has leapt and stayed high since it was at its best.
	HasLeapt bool `json:"has_leapt"`
}

func (w *watch) add(loss float64) {
	if w.Steps++; w.Steps == 1 {
		*w = watch{Steps: 1, Level: loss, First: loss, Lowest: loss, Good: mark{Level: loss, Start: loss}, Best: mark{Level: loss, Start: loss}}
	}
	w.Lowest = min(w.Lowest, loss)
	miss := loss - w.Level
	w.Spread += (math.Abs(miss) - w.Spread) / max(1, min(w.Steps-1, spreadWindow))
	w.Level += miss / min(w.Steps, levelWindow)
	if w.Steps <= earlySteps {
		w.Early = min(w.Level, w.First)
	}
	if w.Steps <= levelWindow {
		// The first mark is older than any spread. It takes one up slowly, so that losses that explode do not count.
		if w.Steps == 2 || w.Spread < 2*w.Good.Spread {
			w.Good.Spread = w.Spread
		} else {
			w.Good.Spread *= 2
		}
		w.Best.Spread = w.Good.Spread
	}
}

func (w *watch) isHigh(loss float64, m *mark) bool {
	return loss-m.Level > m.Margin+noiseSpreads*w.Spread
}

func (w *watch) isSevere(loss float64, m *mark) bool {
	scale := m.Margin + noiseSpreads*m.Spread
	if !m.hasProgress() {
		// Batches that come in order hardly differ at first. How far the loss has dipped is then the only scale.
		scale = max(scale, (m.Level-w.Lowest)/2)
	}
	return w.Steps > 2 && loss-m.Level > severeRatio*scale
}

// isFar is isHigh where the run had progress to lose. Before that, a mark is little more than one batch's luck.
func (w *watch) isFar(loss float64, m *mark) bool {
	return w.isSevere(loss, m) || m.hasProgress() && w.isHigh(loss, m)
}

func (w *watch) isLeap(loss float64) bool { return loss-w.Level > leapSpreads*w.Spread }

func (w *watch) hasImproved() bool { return w.Level < w.Good.Level-w.Spread }

// isCalm reports whether neither this loss nor the level is more than noise above what it should be.
func (w *watch) isCalm(loss float64) bool {
	return loss <= w.Level+w.Spread && w.Level <= w.Good.Level+w.Spread
}

// settle takes the present level as good.
func (w *watch) settle() {
	level := min(w.Level, w.Good.Level+w.Spread/2)
	w.Good = mark{level, w.Spread, max(0, lateShare*(w.Early-level), wholeShare*(w.First-level)), w.First}
	if level <= w.Best.Level+w.Spread/2 {
		w.Best, w.HasLeapt = w.Good, false
	}
}

// move carries the good mark up to a new level.
func (w *watch) move(level float64) {
	rise := level - w.Good.Level
	w.First, w.Early, w.Level = w.First+rise, w.Early+rise, level
	w.Good.Level, w.Good.Spread, w.Good.Start = level, w.Spread, w.First
}
