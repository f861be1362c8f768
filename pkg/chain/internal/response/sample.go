package response

import "math"

const sampleSize = 1024

// Count is the length of the sample of so many weights.
func Count(size int64) int { return int(max(0, min(size, sampleSize))) }

// Places takes one weight from each of equal stretches. The golden ratio keeps it from falling in step with a matrix's rows.
func Places(size int64) []int64 {
	places := make([]int64, Count(size))
	for j := range places {
		_, offset := math.Modf(float64(j) * math.Phi)
		from, to := int64(j)*size/int64(len(places)), int64(j+1)*size/int64(len(places))
		places[j] = from + int64(offset*float64(to-from))
	}
	return places
}

// track is the history of one sampled weight, up to the last update.
type track struct {
	Weight float64  `json:"x"`
	Grad   float64  `json:"g"`
	Means  averages `json:"m"`
	// UpdateSq and FilteredSq are recent means, whose ratio is cᵢ².
	UpdateSq   float64 `json:"u"`
	FilteredSq float64 `json:"f"`
}

func rms(values []float64) float64 {
	var sum float64
	for _, x := range values {
		sum += x * x
	}
	return math.Sqrt(sum / float64(len(values)))
}
