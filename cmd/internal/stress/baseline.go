package stress

import "math"

const (
	// A run is ruined if it loses over ruinShare of the sweep's progress, and also ends above the usual rate.
	ruinShare = 0.05
	// leastProgress is the share of its figure that the sweep must remove for a task to count.
	leastProgress = 0.1
)

// Baseline holds a task's figures without estune.
type Baseline struct {
	// Usual is the figure at the usual rate, held constant, and Best the sweep's, at Rate.
	Start, Usual, Best, Rate, Prodigy float64
	// Again is the figure at Rate with the samples in another order.
	Again float64
}

// newBaseline sweeps rates a factor of 3 apart.
func newBaseline(t *Task, newJob func() *job) Baseline {
	usual, lowest := usualRate(t), -4
	b := Baseline{Start: newJob().start, Usual: newJob().trainPlain(constant(usual)), Best: math.Inf(1), Prodigy: newJob().trainProdigy()}
	if t.Optimizer != sgd && t.Optimizer != momentum {
		lowest = -2
	}
	for power := lowest; power < lowest+8; power++ {
		rate := usual * math.Pow(3, float64(power))
		if figure := newJob().trainPlain(swept(t, rate)); figure < b.Best {
			b.Best, b.Rate = figure, rate
		}
	}
	again := newJob()
	again.random.Uint64()
	b.Again = again.trainPlain(swept(t, b.Rate))
	return b
}

// isSound is false if the sweep makes too little progress to lose, or if its result is luck: its own best rate is
// ruined by another order of the samples.
func (b *Baseline) isSound() bool { return b.Best < (1-leastProgress)*b.Start && !b.Ruined(b.Again) }

// Lost is the share of the sweep's progress that a run with this final figure gives up.
func (b *Baseline) Lost(figure float64) float64 { return (figure - b.Best) / (b.Start - b.Best) }

// Ruined reports whether a run with this final figure is.
func (b *Baseline) Ruined(figure float64) bool { return b.Lost(figure) > ruinShare && figure > b.Usual }
