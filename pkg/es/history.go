package es

// History fits the noise of one sample to a whole run. Unlike Online it forgets nothing. Its rows grow with the run,
// so a billion samples take 600 of them.
type History struct {
	trail   trail
	rows    []Row
	open    Row
	pooled  int
	samples int
}

// historyGrowth is the share of the samples so far that a row covers.
const historyGrowth = 32

// Add takes the next noise sample, with the noise as its Moment.
func (h *History) Add(sample Row) {
	if !sample.IsUsable() {
		return
	}
	h.trail.tame(&sample)
	h.trail.add(&sample)
	h.open.Pool(&sample)
	h.samples++
	if h.pooled++; h.pooled >= h.samples/historyGrowth {
		h.rows, h.open, h.pooled = append(h.rows, h.open), Row{}, 0
	}
}

// Samples counts the samples taken.
func (h *History) Samples() int { return h.samples }

// Fit needs a sample. If fStar is nil, it refers to the recent loss: see Fit.WithFStar.
func (h *History) Fit(fStar *float64) Fit {
	rows := h.rows
	if h.pooled > 0 {
		rows = append(rows[:len(rows):len(rows)], h.open)
	}
	return new(solver).fitNoise(rows, fStar)
}
