package sampler

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
)

// successes calls visit for each of n trials that succeeds with probability p. It jumps over the failures between
// them, whose number is geometric.
func successes(n int, p float64, random *rand.Rand, visit func(int)) {
	rate := -math.Log1p(-p) // infinite for p = 1, so that no trial fails
	for i := 0; ; i++ {
		failures := math.Floor(random.ExpFloat64() / rate)
		if !(failures < float64(n-i)) {
			return
		}
		i += int(failures)
		visit(i)
	}
}

type uniformIndependent struct{}

func (uniformIndependent) draw(b *Batch, state State, random *rand.Rand) {
	n := state.Population
	successes(n, float64(b.Size)/float64(n), random, func(i int) { b.add(i, 1/float64(b.Size)) })
}

// bands is the Independent scheme for any pᵢ. Samples are grouped by their probability's power of two, tried with the
// largest of their band, and thinned to their own, which rejects under half. The last band takes all that are too rare
// to add a whole trial together, so a draw costs O(batch + log n).
type bands struct {
	p        []float64
	baseSize int
	bands    []band
}

type band struct {
	members []int
	largest float64
}

func newBands(p []float64, baseSize int) *bands {
	groups := make([]band, bits.Len(uint(len(p)))+1)
	top := math.Ilogb(slices.Max(p))
	for i, probability := range p {
		group := &groups[min(top-math.Ilogb(probability), len(groups)-1)]
		group.members, group.largest = append(group.members, i), max(group.largest, probability)
	}
	return &bands{p: p, baseSize: baseSize, bands: slices.DeleteFunc(groups, func(b band) bool { return b.members == nil })}
}

func (s *bands) draw(b *Batch, _ State, random *rand.Rand) {
	scale := float64(b.Size) / float64(s.baseSize)
	for _, band := range s.bands {
		tried := min(1, scale*band.largest)
		successes(len(band.members), tried, random, func(member int) {
			i := band.members[member]
			if p := min(1, scale*s.p[i]); random.Float64()*tried < p {
				b.add(i, 1/(float64(len(s.p))*p))
			}
		})
	}
}
