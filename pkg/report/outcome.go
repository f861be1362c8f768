package report

import (
	"fmt"
	"math"
	"slices"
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
	if caveats := r.caveats(first, last); caveats != nil {
		f.Lead, f.Trouble = strings.TrimSuffix(f.Lead, ".")+", but "+strings.Join(caveats, ", and ")+".", true
	}
	if !r.testAccuracy.isEmpty() {
		f.Detail += ", and test accuracy ended at " + accuracy(r.testAccuracy.tail(0)[0].mean)
	}
	f.Detail += "."
	return f
}

const (
	// A run is far above its best if it has given up setbackShare of its progress, and setbackNoise times a small
	// difference between two of its stretches. It is cut into at most that many.
	setbackShare, setbackNoise, stretches = 0.25, 12, 32
	// manySkips is the number of skipped steps that is worth the first sentence wherever they fall.
	manySkips = 25
)

// setback returns the best loss, if the last is far above it.
func (r *run) setback(first, last float64) (best float64, isFar bool) {
	parts := r.loss.coarse(stretches)
	if len(parts) < stretches/2 {
		return 0, false
	}
	best = parts[0].mean
	var differences []float64
	for i, part := range parts[1:] {
		best, differences = min(best, part.mean), append(differences, math.Abs(part.mean-parts[i].mean))
	}
	slices.Sort(differences)
	// The lower quartile still shows the noise if the run was wild for half of its length.
	return best, last-best > setbackShare*max(0, first-best)+setbackNoise*differences[len(differences)/4]
}

// caveats are what a reader must know along with the loss.
func (r *run) caveats(first, last float64) (caveats []string) {
	if best, isFar := r.setback(first, last); isFar {
		caveats = append(caveats, "it ended far above its best of "+rounded(best))
	}
	lateSkips := !r.skippedLoss.isEmpty() && float64(r.skippedLoss.tail(0)[0].last.step) > 0.95*float64(r.updated.step)
	switch {
	case lateSkips:
		caveats = append(caveats, fmt.Sprintf("the run skipped %s, near the end at a loss of %s",
			counted(r.skipped, "step"), rounded(r.skippedLoss.lateMean())))
	case r.lastSkips > 1:
		caveats = append(caveats, "the run skipped its last "+counted(r.lastSkips, "step"))
	case r.skipped >= manySkips:
		caveats = append(caveats, "the run skipped "+counted(r.skipped, "step"))
	}
	if len(r.notices.of(chain.EventPluginFailed)) > 0 {
		caveats = append(caveats, "a plugin failed")
	}
	if r.isOpenEnded && len(r.notices.of(chain.EventUnknownLength)) > 0 {
		caveats = append(caveats, "the run's length was not given, so its step could not decay")
	}
	return caveats
}
