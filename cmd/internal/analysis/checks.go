package analysis

import (
	"math"
	"slices"

	"github.com/estune/estune/pkg/es"
)

// Residuals describes measured/fitted − 1 over the measurements.
type Residuals struct {
	Count int     `json:"count"`
	Mean  float64 `json:"mean"`
	RMS   float64 `json:"rms"`
	Min   float64 `json:"min"`
	Max   float64 `json:"max"`
}

// Envelope is the fit, multiplied by the factor that puts it above nearly all of the file's measurements.
type Envelope struct {
	es.Constants
	Factor  float64 `json:"factor"`
	Covered float64 `json:"covered"`
}

// Forecast is the record of a running envelope, which bounds each measurement from the earlier ones alone.
type Forecast struct {
	Count   int     `json:"count"`
	Covered float64 `json:"covered"`
	// MedianRatio is the median of envelope/measured.
	MedianRatio float64 `json:"median_ratio"`
}

// thinned keeps at most maxRows values, evenly spaced.
type thinned[T any] struct {
	kept            []T
	seen, doublings int
}

func (t *thinned[T]) add(value T) {
	if t.seen++; (t.seen-1)%(1<<t.doublings) != 0 {
		return
	}
	if len(t.kept) == maxRows {
		for i := range maxRows / 2 {
			t.kept[i] = t.kept[2*i]
		}
		t.kept = t.kept[:maxRows/2]
		t.doublings++
	}
	t.kept = append(t.kept, value)
}

// ratio is a/b, and whether that is a number whose square is finite.
func ratio(a, b float64) (float64, bool) { return a / b, a/b < 1e100 }

// addForecast records bound/measured, if there was a bound.
func addForecast(forecasts *thinned[float64], bound, measured float64) {
	if x, ok := ratio(bound, measured); ok && bound > 0 {
		forecasts.add(x)
	}
}

func newForecast(ratios []float64) *Forecast {
	n := len(ratios)
	if n == 0 {
		return nil
	}
	slices.Sort(ratios)
	missed, _ := slices.BinarySearch(ratios, 1)
	return &Forecast{Count: n, Covered: float64(n-missed) / float64(n), MedianRatio: ratios[n/2]}
}

// assess follows describe, and compares the measurements with the fit.
func (r *Result) assess(measurements []measurement, forecasts []float64) {
	r.measurements, r.Forecast, r.Shares = measurements, newForecast(forecasts), r.shares.ByRegime()
	var ratios []float64
	for _, m := range measurements {
		if x, ok := ratio(m.Moment, m.fitted); ok {
			ratios = append(ratios, x)
		}
	}
	n := len(ratios)
	if n == 0 {
		return
	}
	slices.Sort(ratios)
	var sum, squares float64
	for _, x := range ratios {
		sum, squares = sum+(x-1), squares+(x-1)*(x-1)
	}
	r.Residuals = &Residuals{Count: n, Mean: sum / float64(n), RMS: math.Sqrt(squares / float64(n)), Min: ratios[0] - 1, Max: ratios[n-1] - 1}

	// The rank at which one more measurement like these would be covered with the wanted probability.
	factor := max(1, ratios[min(n, int(math.Ceil(es.Coverage*float64(n+1))))-1])
	covered, _ := slices.BinarySearch(ratios, math.Nextafter(factor, math.Inf(1)))
	times := func(x float64) float64 { return min(es.Unbounded, x*factor) }
	r.Envelope = &Envelope{
		Constants: es.Constants{A: times(r.A), B: times(r.B), C: times(r.C)},
		Factor:    factor, Covered: float64(covered) / float64(len(r.measurements)),
	}
}
