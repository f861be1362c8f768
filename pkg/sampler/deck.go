package sampler

import "math/rand/v2"

// deck deals 0 to n−1 in random order, by a Fisher–Yates shuffle that goes only as far as it is dealt. A slot holds
// its card less its own position, so zeros are a fresh deck, and a deck that was dealt to its end is fresh again.
type deck []int

func newDeck(n int) deck { return make(deck, n) }

// deal returns the card for position i, once those before it are dealt, and the slot that it changed.
func (d deck) deal(i int, random *rand.Rand) (card, slot int) {
	slot = i + random.IntN(len(d)-i)
	card = d[slot] + slot
	d[slot] = d[i] + i - slot
	d[i] = 0
	return card, slot
}

// epochs is the Normal scheme.
type epochs struct {
	deck   deck
	random *stream
	// The deck stands after dealt samples of the run with this seed.
	seed  uint64
	dealt int64
}

func (e *epochs) draw(b *Batch, state State, _ *rand.Rand) {
	if e.dealt != state.Samples || e.seed != state.Seed {
		clear(e.deck)
		e.seed, e.dealt = state.Seed, state.Samples-state.Samples%int64(len(e.deck))
		for e.dealt < state.Samples {
			e.next()
		}
	}
	for range b.Size {
		b.add(e.next(), 1/float64(b.Size))
	}
}

func (e *epochs) next() int {
	epoch, position := e.dealt/int64(len(e.deck)), int(e.dealt%int64(len(e.deck)))
	if position == 0 {
		e.random.restart(e.seed, forEpoch, epoch)
	}
	e.dealt++
	card, _ := e.deck.deal(position, e.random.Rand)
	return card
}

// subsets is the TauNice scheme.
type subsets struct {
	deck    deck
	changed []int
}

func (s *subsets) draw(b *Batch, _ State, random *rand.Rand) {
	s.changed = s.changed[:0]
	for i := range b.Size {
		card, slot := s.deck.deal(i, random)
		b.add(card, 1/float64(b.Size))
		s.changed = append(s.changed, slot)
	}
	for _, slot := range s.changed {
		s.deck[slot] = 0
	}
}
