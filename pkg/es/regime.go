package es

import (
	"fmt"
	"math"
	"strings"

	"github.com/estune/estune/pkg/signals"
)

// Shares are the parts of the noise that 2Aδ, (B−1)·G and C hold, in the order of signals.Shares. They are the same for
// any batch size. All are 0 where there is no noise.
type Shares [terms]Range

// Shares splits the noise at a gap and a G.
func (f Fit) Shares(gap Range, fullGradNormSq float64) (shares Shares) {
	term, grad := f.gapTerm(gap), max(0, fullGradNormSq)
	split := func(gapTerm float64, c Constants) vector { return vector{gapTerm, max(0, c.B-1) * grad, c.C} }
	best, low, high := split(term.Best, f.Best), split(term.Low, f.Low), split(term.High, f.High)
	total := best[0] + best[1] + best[2]
	if !(total > 0 && total < Unbounded) {
		return shares
	}
	for j := range shares {
		shares[j] = Range{Best: best[j] / total, Low: low[j] / total, High: high[j] / total}.upTo(1)
	}
	// The shares add up to 1, so each is limited by the others too.
	for j, own := range shares {
		a, b := shares[(j+1)%terms], shares[(j+2)%terms]
		shares[j].Low = min(own.Best, max(own.Low, 1-a.High-b.High))
		shares[j].High = max(own.Best, min(own.High, 1-a.Low-b.Low))
	}
	return shares
}

// gapTerm is 2Aδ, with the doubts about both.
func (f Fit) gapTerm(gap Range) Range {
	gap = gap.upTo(largest)
	best := f.Best.A * gap.Best
	low := 0.0
	if best > 0 {
		low = best / math.Exp(math.Hypot(math.Log(f.Best.A/f.Low.A), math.Log(gap.Best/gap.Low)))
	}
	above := math.Hypot((f.High.A-f.Best.A)*gap.Best, max(f.Best.A, f.High.A/2)*(gap.High-gap.Best))
	return Range{Best: 2 * best, Low: 2 * low, High: 2 * (best + above)}
}

// ByRegime returns the shares under the names of their regimes.
func (s *Shares) ByRegime() map[string]Range {
	named := map[string]Range{}
	for j, share := range s {
		named[signals.Shares[j].Regime] = share
	}
	return named
}

// String lists the shares for a person.
func (s *Shares) String() string {
	var parts [terms]string
	for j, r := range s {
		parts[j] = fmt.Sprintf("%s %.0f%% (%.0f to %.0f)", signals.Shares[j].Regime, 100*r.Best, 100*r.Low, 100*r.High)
	}
	return strings.Join(parts[:], ", ")
}

const (
	// A term is named when it holds over half of the noise, and its lower limit is over leastShare. It takes over from
	// another at takeOver, so that an even split does not flicker, and stays down to keptShare.
	leastShare, takeOver, keptShare = 0.1, 0.6, 0.4
)

// Regime names the term that holds most of the noise, given the one that has so far.
func (s *Shares) Regime(current string) string {
	regime, needed := signals.RegimeUndetermined, 0.5
	for j, share := range s {
		if signals.Shares[j].Regime == current && share.Best > keptShare {
			regime, needed = current, takeOver
		}
	}
	for j, share := range s {
		if share.Best > needed && share.Low > leastShare {
			return signals.Shares[j].Regime
		}
	}
	return regime
}
