package es

import "math"

// slope regresses a batch's ‖g‖² on its loss at one moment, from the changes of both between neighbouring steps. Samples
// with a larger loss have a larger gradient, by ‖∇fᵢ‖² ≤ 2Lᵢ·(fᵢ − fᵢ*), and that is where A comes from. Unlike a trend
// over the run, it does not confuse A with B, nor with a network's sharpening.
type slope struct {
	// Loss and NormSq are the last step's, and Change the x that led to them.
	Loss   float64 `json:"loss"`
	NormSq float64 `json:"norm_sq"`
	Change float64 `json:"change"`
	// X and Y are the running means of the two changes, each relative to the recent ‖g‖². XX and XY are their moments
	// about those, Lagged is that of x with the x before, and Doubt the variance of XY.
	X      float64 `json:"x"`
	Y      float64 `json:"y"`
	XX     float64 `json:"xx"`
	XY     float64 `json:"xy"`
	Lagged float64 `json:"lagged"`
	Doubt  float64 `json:"doubt"`
	// Signal is the mean of G/E‖g‖² over those steps.
	Signal float64 `json:"signal"`
	Pairs  float64 `json:"pairs"`
}

const (
	// The means cover 1/slopeDivisor of the run, and at most slopeSteps.
	slopeDivisor, slopeSteps = 5, 1000
	fewestPairs              = 20
	// Neighbouring changes share a batch, which raises the variance of their mean product by overlap.
	overlap = 1.5
	// Changes between independent batches have a correlation of −½. Well above that, the loss moves with the weights
	// and not with the batch.
	leastReversal = -0.25
)

// add takes a step whose recent mean of ‖g‖² is level, or 0 if it cannot be compared with the step before.
func (s *slope) add(loss, normSq, level, signal float64) {
	// A spike is no larger than outlier times the level, in this pair and in the next.
	size := max(level, max(normSq, s.NormSq)/outlier)
	x, y := (loss-s.Loss)/size, (normSq-s.NormSq)/size
	if s.Loss, s.NormSq = loss, normSq; !(level > 0 && math.Abs(x) < 1e70) {
		return
	}
	s.Pairs++
	weight := 1 / min(s.Pairs, fewestPairs+s.Pairs/slopeDivisor, slopeSteps)
	s.Signal += weight * (signal - s.Signal)
	x, y = x-s.X, y-s.Y
	s.X, s.Y = s.X+weight*x, s.Y+weight*y
	s.XX += weight * (x*x - s.XX)
	s.XY += weight * (x*y - s.XY)
	s.Lagged += weight * (x*s.Change - s.Lagged)
	if s.Change = x; s.XX > 1/largest {
		miss := weight * x * (y - x*s.XY/s.XX)
		s.Doubt = (1-weight)*(1-weight)*s.Doubt + miss*miss
	}
}

// rescale follows a change of the batch size that multiplies ‖g‖² by factor.
func (s *slope) rescale(factor float64) {
	s.X, s.Change = s.X/factor, s.Change/factor
	s.XX, s.Lagged, s.XY, s.Doubt = s.XX/(factor*factor), s.Lagged/(factor*factor), s.XY/factor, s.Doubt/(factor*factor)
}

// estimate is the slope with its standard error. It is 0 if batches do not differ in their loss.
func (s *slope) estimate() (value, standardError float64, isKnown bool) {
	if s.Pairs < fewestPairs {
		return 0, 0, false
	}
	if !(s.XX > 1/largest && s.Lagged < max(leastReversal, 2.5/math.Sqrt(s.Pairs)-0.5)*s.XX) {
		return 0, 0, true
	}
	return s.XY / s.XX, math.Sqrt(overlap*s.Doubt) / s.XX, true
}
