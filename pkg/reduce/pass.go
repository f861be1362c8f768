package reduce

import (
	"runtime"
	"sync"
	"sync/atomic"
)

const (
	// tileWidth is how many columns are summed at a time: their sums stay in the cache while the rows stream by.
	tileWidth = 8192
	// threadedValues is the size from which a second thread gains more than its waking costs.
	threadedValues = 1 << 18
)

// pass is one sweep over a matrix of gradients, in tiles of columns. The tiles' results are joined in order, so threads
// change no result.
type pass[T Float] struct {
	Parts[T]
	totals *Totals
	// fresh says that totals.Sum holds nothing yet.
	fresh bool
	// mean is set in the batch's last pass.
	mean []T

	width int
	// scratch holds a tile for each thread. A batch that comes all at once is summed there and never in memory.
	scratch []float64
	results []tileResult
	// taken counts the tiles that threads have begun.
	taken   atomic.Int64
	helpers sync.WaitGroup
}

type tileResult struct{ partNormSq, meanNormSq float64 }

func (p *pass[T]) run() (partNormSq, meanNormSq float64) {
	p.taken.Store(0)
	for helper := range p.plan() - 1 {
		p.helpers.Go(func() { p.work(helper + 1) })
	}
	p.work(0)
	p.helpers.Wait()
	for _, r := range p.results {
		partNormSq, meanNormSq = partNormSq+r.partNormSq, meanNormSq+r.meanNormSq
	}
	return partNormSq, meanNormSq
}

// plan lays out the memory, and returns the number of threads.
func (p *pass[T]) plan() (threads int) {
	p.results, threads = resized(p.results, (p.width+tileWidth-1)/tileWidth), 1
	if max(len(p.Grads), 2)*p.width >= threadedValues {
		threads = min(runtime.GOMAXPROCS(0), len(p.results))
	}
	if p.inScratch() {
		p.scratch = resized(p.scratch, threads*min(p.width, tileWidth))
	} else {
		p.totals.Sum = resized(p.totals.Sum, p.width)
	}
	return threads
}

func (p *pass[T]) inScratch() bool { return p.fresh && p.mean != nil }

func (p *pass[T]) work(thread int) {
	for tile := int(p.taken.Add(1)) - 1; tile < len(p.results); tile = int(p.taken.Add(1)) - 1 {
		from, to := tile*tileWidth, min((tile+1)*tileWidth, p.width)
		var sum, squares []float64
		if p.inScratch() {
			sum = p.scratch[thread*tileWidth:][:to-from]
		} else {
			sum = p.totals.Sum[from:to]
		}
		if len(p.totals.Squares) > 0 {
			squares = p.totals.Squares[from:to]
		}
		if p.fresh {
			clear(sum)
		}
		p.results[tile] = tileResult{partNormSq: p.addRows(sum, squares, from)}
		if p.mean != nil {
			p.results[tile].meanNormSq = scale(p.mean[from:to], sum, 1/float64(p.totals.Samples))
		}
	}
}

// addRows adds the rows from a column on, and returns the weighted sum of their squared norms. It takes
// four at a time, one from each quarter, so that even short rows are read as four long streams.
func (p *pass[T]) addRows(sum, squares []float64, column int) (normSq float64) {
	var rows [4][]T
	var norms [4]float64
	weights := [4]float64{1, 1, 1, 1}
	take := func(slot, row int) {
		if rows[slot] = p.Grads[row][column : column+len(sum)]; p.Weights != nil {
			weights[slot] = float64(p.Weights[row])
		}
	}
	addSquare := func(slot, row int) float64 {
		factor := weights[slot] * weights[slot]
		if p.Discounts != nil {
			factor *= p.Discounts[row]
		}
		if len(squares) > 0 {
			addSquares(squares, rows[slot], factor/float64(p.Samples))
		}
		return float64(factor * norms[slot])
	}
	stream := len(p.Grads) / len(rows)
	for row := range stream {
		for slot := range rows {
			take(slot, row+slot*stream)
		}
		addFourRows(sum, &rows, &weights, &norms)
		normSq += addSquare(0, row) + addSquare(1, row+stream) + addSquare(2, row+2*stream) + addSquare(3, row+3*stream)
	}
	for row := len(rows) * stream; row < len(p.Grads); row++ {
		take(0, row)
		norms[0] = addRow(sum, rows[0], weights[0])
		normSq += addSquare(0, row)
	}
	return normSq
}
