package report

import (
	"fmt"
	"strings"

	"github.com/estune/estune/pkg/chain"
)

// losses returns the loss at the start and at the end, from one and the same source.
func (r *run) losses() (first, last float64, known bool) {
	switch {
	case len(r.fullLoss.buckets) > 1 || (r.loss.isEmpty() && !r.fullLoss.isEmpty()):
		return r.fullLoss.buckets[0].mean, r.fullLoss.tail(0)[0].mean, true
	case r.loss.isEmpty():
		return 0, 0, false
	case !r.trainLoss.isEmpty() && r.trainLoss.tail(0)[0].last.step >= r.updated.step:
		return r.firstLoss, r.trainLoss.tail(0)[0].mean, true
	}
	return r.firstLoss, r.loss.lateMean(), true
}

func (r *run) outcome() finding {
	first, last, known := r.losses()
	if !known {
		return finding{Lead: "The run made no update.", Trouble: true}
	}
	f := finding{
		Lead:   fmt.Sprintf("The training loss went from %s to %s.", rounded(first), rounded(last)),
		Detail: fmt.Sprintf("That took %s on %s", counted(r.reached.step, "update"), counted(r.reached.samples, "sample")),
	}
	if last > first {
		f.Lead, f.Trouble = strings.Replace(f.Lead, "went", "rose", 1), true
	}
	if caveats := r.caveats(); caveats != nil {
		f.Lead, f.Trouble = strings.TrimSuffix(f.Lead, ".")+", but "+strings.Join(caveats, ", and ")+".", true
	}
	if !r.testAccuracy.isEmpty() {
		f.Detail += ", and test accuracy ended at " + accuracy(r.testAccuracy.tail(0)[0].mean)
	}
	f.Detail += "."
	return f
}

// caveats are what a reader must know along with the loss.
func (r *run) caveats() (caveats []string) {
	if rise, ok := r.setback.Get(); ok {
		caveats = append(caveats, "it ended far above its best, by "+rounded(rise))
	}
	lateSkips := !r.skippedLoss.isEmpty() && float64(r.skippedLoss.tail(0)[0].last.step) > 0.95*float64(r.updated.step)
	switch {
	case lateSkips:
		caveats = append(caveats, fmt.Sprintf("the run skipped %s, near the end at a loss of %s",
			counted(r.skipped, "step"), rounded(r.skippedLoss.lateMean())))
	case r.lastSkips > 1:
		caveats = append(caveats, "the run skipped its last "+counted(r.lastSkips, "step"))
	case len(r.notices.of(chain.EventSkipping)) > 0:
		caveats = append(caveats, "the run skipped "+counted(r.skipped, "step"))
	}
	if len(r.notices.of(chain.EventPluginFailed)) > 0 {
		caveats = append(caveats, "a plugin failed")
	}
	if r.isOpenEnded && len(r.notices.of(chain.EventUnknownLength)) > 0 {
		caveats = append(caveats, "the run's length was not given, so it could not end on a decay or on its average")
	}
	return caveats
}
