package es

import "math"

// Row is one measurement of the model's three quantities, or a mean of several. The model is linear, so a mean of
// rows obeys it as they do.
type Row struct {
	Loss           float64 `json:"f"`
	FullGradNormSq float64 `json:"G"`
	// Moment is what is fitted: the second moment, or the noise of one sample.
	Moment float64 `json:"y"`
	// Weight is the row's precision relative to others of its size, such as the number of gradients behind it.
	Weight float64 `json:"w"`
}

// largest bounds the numbers of a usable row, so that sums and products of them stay finite.
const largest = 1e150

// IsUsable reports whether the row has a weight, a Moment that is not negative, and no number beyond 1e150.
func (r *Row) IsUsable() bool {
	return r.Weight > 0 && r.Moment >= 0 && r.size()+math.Abs(r.Loss)+r.Weight < largest
}

// size is the scale of the row's errors.
func (r *Row) size() float64 { return r.Moment + math.Abs(r.FullGradNormSq) }

// toward moves r by a share of the way to other.
func (r *Row) toward(other *Row, share float64) {
	keep := 1 - share
	r.Loss += share * (other.Loss - r.Loss)
	r.FullGradNormSq = keep*r.FullGradNormSq + share*other.FullGradNormSq
	r.Moment = keep*r.Moment + share*other.Moment
}

// Pool makes r the mean of itself and other.
func (r *Row) Pool(other *Row) {
	r.Weight += other.Weight
	r.toward(other, other.Weight/r.Weight)
}

// trail is a short running mean of rows. It holds none of the next row's errors, so it can weigh that row and be its
// instrument.
type trail struct {
	Mean Row
	// Last is the size of the latest row.
	Last float64
	Rows int
}

const (
	trailShare = 0.25
	// trailSlack is how far the mean may stay above the last two rows. Noise can fall by orders in a few rows.
	trailSlack = 3
	// outlier is the multiple of the recent size beyond which a row is a spike.
	outlier = 16
)

func (t *trail) add(r *Row) {
	t.Rows++
	share := max(trailShare, 1/float64(t.Rows))
	size, level := r.size(), t.Mean.size()
	if ceiling := trailSlack * max(size, t.Last); level > ceiling && ceiling > 0 {
		share = max(share, (level-ceiling)/(level-size))
	}
	t.Mean.toward(r, share)
	t.Last = size
}
