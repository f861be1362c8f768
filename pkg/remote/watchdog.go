package remote

import (
	"sync/atomic"
	"time"
)

// ticksPerLimit is how often the watchdog looks within one time limit.
const ticksPerLimit = 10

// watchdog ends a call that runs too long. It counts ticks, not wall time, so a call costs no timer, and a job that
// was suspended in mid-call does not find its plugins overdue when it wakes.
type watchdog struct {
	// ticksLeft is 0 while no call is in progress.
	ticksLeft atomic.Int64
	expired   atomic.Bool
}

// watch calls expire if a call overruns, and returns then or when done is closed.
func (w *watchdog) watch(limit time.Duration, done <-chan struct{}, expire func()) {
	ticker := time.NewTicker(max(limit/ticksPerLimit, time.Microsecond))
	defer ticker.Stop()
	for {
		select {
		case <-done:
			return
		case <-ticker.C:
		}
		if left := w.ticksLeft.Load(); left > 0 && w.ticksLeft.CompareAndSwap(left, left-1) && left == 1 {
			w.expired.Store(true)
			expire()
			return
		}
	}
}

// arm allows that many time limits from now.
func (w *watchdog) arm(limits int64) { w.ticksLeft.Store(limits*ticksPerLimit + 1) }
func (w *watchdog) disarm()          { w.ticksLeft.Store(0) }
