package reduce

import "runtime"

const (
	// tileWidth is how many columns are summed at a time: their sums stay in the cache while the rows stream by.
	tileWidth = 8192
	// threadedValues is the size from which a second thread gains more than its waking costs.
	threadedValues = 1 << 18
	// minTasks is how many tasks a large input is cut into at least. Narrow rows are cut into bands to reach it.
	minTasks = 16
	// minBandRows keeps the cost of joining the bands' sums small beside that of making them.
	minBandRows = 32
)

// pass is one sweep over a matrix of gradients, as a grid of tasks: bands of rows by tiles of columns. The grid
// depends on the matrix's shape alone and the tasks' results are joined in order, so threads change no result.
type pass[T Float] struct {
	Parts[T]
	totals *Totals
	// fresh says that totals.Sum holds nothing yet.
	fresh bool
	// mean is set in the batch's last pass.
	mean []T

	width, tiles, bands int
	// bandSums holds the sums, and then the squares, of each band after the first.
	bandSums []float64
	// scratch holds a tile for each thread. A batch that comes all at once is summed there and never in memory.
	scratch []float64
	results []taskResult
	crew    *crew
}

type taskResult struct{ partNormSq, meanNormSq float64 }

func (p *pass[T]) run() (partNormSq, meanNormSq float64) {
	threads := p.plan()
	if threads == 1 {
		for task := range p.results {
			p.do(task, 0)
		}
	} else {
		if p.crew == nil {
			p.crew = new(crew)
		}
		p.crew.run(len(p.results), threads, p.do)
	}
	for _, r := range p.results {
		partNormSq, meanNormSq = partNormSq+r.partNormSq, meanNormSq+r.meanNormSq
	}
	if p.bands == 1 {
		return partNormSq, meanNormSq
	}
	for band := 1; band < p.bands; band++ {
		sum, squares := p.sumsOf(band)
		addRow(p.totals.Sum, sum, 1)
		addRow(p.totals.Squares, squares, 1)
	}
	if p.mean != nil {
		meanNormSq = scale(p.mean, p.totals.Sum, 1/float64(p.totals.Samples))
	}
	return partNormSq, meanNormSq
}

// plan lays out the grid and its memory, and returns the number of threads.
func (p *pass[T]) plan() (threads int) {
	rows := len(p.Grads)
	p.tiles, p.bands, threads = (p.width+tileWidth-1)/tileWidth, 1, 1
	if max(rows, 2)*p.width >= threadedValues {
		p.bands = max(1, min(minTasks/p.tiles, rows/minBandRows))
		threads = min(runtime.GOMAXPROCS(0), p.tiles*p.bands)
	}
	p.results = resized(p.results, p.tiles*p.bands)
	p.bandSums = resized(p.bandSums, (p.bands-1)*(p.width+len(p.totals.Squares)))
	if p.inScratch() {
		p.scratch = resized(p.scratch, threads*min(p.width, tileWidth))
	} else {
		p.totals.Sum = resized(p.totals.Sum, p.width)
	}
	return threads
}

func (p *pass[T]) inScratch() bool { return p.fresh && p.mean != nil && p.bands == 1 }

func (p *pass[T]) sumsOf(band int) (sum, squares []float64) {
	if band == 0 {
		return p.totals.Sum, p.totals.Squares
	}
	size := p.width + len(p.totals.Squares)
	own := p.bandSums[(band-1)*size : band*size]
	return own[:p.width], own[p.width:]
}

func (p *pass[T]) do(task, thread int) {
	band, from := task/p.tiles, task%p.tiles*tileWidth
	to := min(from+tileWidth, p.width)
	sum, squares := p.sumsOf(band)
	if p.inScratch() {
		sum = p.scratch[thread*tileWidth:][:to-from]
	} else {
		sum = sum[from:to]
	}
	if len(squares) > 0 {
		squares = squares[from:to]
	}
	if p.fresh || band > 0 {
		clear(sum)
	}
	if band > 0 {
		clear(squares)
	}
	result := taskResult{partNormSq: p.addRows(sum, squares, from, len(p.Grads)*band/p.bands, len(p.Grads)*(band+1)/p.bands)}
	if p.mean != nil && p.bands == 1 {
		result.meanNormSq = scale(p.mean[from:to], sum, 1/float64(p.totals.Samples))
	}
	p.results[task] = result
}

// addRows adds the rows [first, end) from a column on, and returns the weighted sum of their squared norms. It takes
// four at a time, one from each quarter, so that even short rows are read as four long streams.
func (p *pass[T]) addRows(sum, squares []float64, column, first, end int) (normSq float64) {
	var rows [4][]T
	var norms [4]float64
	weights := [4]float64{1, 1, 1, 1}
	take := func(slot, row int) {
		if rows[slot] = p.Grads[row][column : column+len(sum)]; p.Weights != nil {
			weights[slot] = float64(p.Weights[row])
		}
	}
	addSquare := func(slot, row int) {
		factor := weights[slot] * weights[slot]
		if p.Discounts != nil {
			factor *= p.Discounts[row]
		}
		if normSq += float64(factor * norms[slot]); len(squares) > 0 {
			addSquares(squares, rows[slot], factor/float64(p.Samples))
		}
	}
	stream := (end - first) / len(rows)
	for row := first; row < first+stream; row++ {
		for slot := range rows {
			take(slot, row+slot*stream)
		}
		addFourRows(sum, &rows, &weights, &norms)
		for slot := range rows {
			addSquare(slot, row+slot*stream)
		}
	}
	for row := first + len(rows)*stream; row < end; row++ {
		take(0, row)
		norms[0] = addRow(sum, rows[0], weights[0])
		addSquare(0, row)
	}
	return normSq
}
