package es

import "math"

// Envelope turns predictions of a positive quantity into upper bounds that about Coverage of the coming measurements
// stay under. It follows the recent ratio of measurement to prediction, and widens its margin at each miss and
// narrows it otherwise, which holds the share of misses whatever their distribution (Gibbs and Candès, Adaptive
// Conformal Inference Under Distribution Shift, 2021). Its zero value is ready.
type Envelope struct {
	// Bias and Scatter are the recent mean and mean deviation of the logarithm of the ratio.
	Bias    float64 `json:"bias"`
	Scatter float64 `json:"scatter"`
	// Margin is added to firstMargin, in units of Scatter.
	Margin float64 `json:"margin"`
	Count  int     `json:"count"`
}

// Coverage is the share of measurements that an Envelope aims to cover.
const Coverage = 0.96

const (
	firstMargin  = 2.6
	marginGain   = 0.15
	biasWindow   = 12
	scatterCount = 40
	// firstScatter counts as one measurement.
	firstScatter = 0.4
)

// Factor times a prediction bounds the next measurement.
func (e *Envelope) Factor() float64 { return math.Exp(e.Bias + e.headroom()) }

func (e *Envelope) headroom() float64 {
	if e.Count == 0 {
		return firstMargin * firstScatter
	}
	// Rounding alone must not count as a miss.
	return max(0, firstMargin+e.Margin)*e.Scatter + 1e-9
}

// Add takes a measurement, and the prediction that was made before it.
func (e *Envelope) Add(predicted, measured float64) {
	surprise := math.Log(measured/predicted) - e.Bias
	if !(math.Abs(surprise+e.Bias) < 100) {
		return
	}
	if e.Count == 0 {
		e.Scatter = firstScatter
	}
	e.Margin = max(-firstMargin, e.Margin-marginGain*(1-Coverage))
	if surprise > e.headroom() {
		e.Margin = min(10*firstMargin, e.Margin+marginGain)
	}
	e.Count = min(e.Count+1, scatterCount)
	// A fall, as at the start of a run, is little reason to raise an upper bound.
	deviation := max(min(surprise, 1+4*e.Scatter), min(-surprise, 1.2*e.Scatter))
	e.Scatter += (deviation - e.Scatter) / float64(e.Count+1)
	e.Bias += surprise / float64(min(e.Count, biasWindow))
}
