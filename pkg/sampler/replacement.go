package sampler

import "math/rand/v2"

type uniformReplacement struct{}

func (uniformReplacement) draw(b *Batch, state State, random *rand.Rand) {
	for range b.Size {
		b.add(random.IntN(state.Population), 1/float64(b.Size))
	}
}

// aliasTable draws from any distribution in constant time (Vose, 1991): pick a column evenly, then the column's own
// sample with probability keep, and else its alias.
type aliasTable []aliasColumn

type aliasColumn struct {
	keep  float64
	alias int
	// share is n·qᵢ.
	share float64
}

func newAliasTable(q []float64, total float64) aliasTable {
	table := make(aliasTable, len(q))
	var under, over []int
	sort := func(i int) {
		if table[i].keep < 1 {
			under = append(under, i)
		} else {
			over = append(over, i)
		}
	}
	for i := range q {
		share := q[i] / total * float64(len(q))
		table[i] = aliasColumn{keep: share, alias: i, share: share}
		sort(i)
	}
	// A column that rounding leaves over is its own alias.
	for len(under) > 0 && len(over) > 0 {
		small, large := under[len(under)-1], over[len(over)-1]
		under, over = under[:len(under)-1], over[:len(over)-1]
		table[small].alias = large
		table[large].keep -= 1 - table[small].keep
		sort(large)
	}
	return table
}

func (t aliasTable) draw(b *Batch, _ State, random *rand.Rand) {
	for range b.Size {
		i := random.IntN(len(t))
		if random.Float64() >= t[i].keep {
			i = t[i].alias
		}
		b.add(i, 1/(float64(b.Size)*t[i].share))
	}
}
