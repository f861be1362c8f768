package sampler_test

import (
	"fmt"
	"log"

	"github.com/estune/estune/pkg/sampler"
)

// SGD on f(x) = mean of ½(x − yᵢ)², whose minimum is the mean of y. The large sample is drawn ten times as often as
// each of the others, and its weight makes up for that.
func Example() {
	y := []float64{1, 2, 3, 30}
	s, err := sampler.NewImportance([]float64{1, 1, 1, 10}, 64, 1)
	if err != nil {
		log.Fatal(err)
	}
	var x float64
	var batch sampler.Batch
	for step := range 5000 {
		s.Draw(&batch)
		var gradient float64
		for j, i := range batch.Indices {
			gradient += batch.Weights[j] * (x - y[i])
		}
		x -= gradient / float64(step+1)
	}
	fmt.Printf("%.1f\n", x)
	// Output: 9.0
}
