package gomlx

import (
	"errors"
	"fmt"

	"github.com/gomlx/gomlx/ml/train"
)

// Draw says how a training batch was sampled, so that its noise is estimated rightly. A data set passes it by setting
// Batch.Spec to a *Draw. Without one, a batch counts as its rows, drawn with replacement.
//
// The batch's loss must be an unbiased estimate of the full loss as it stands: sampling weights, and the zero weights
// of padding rows, belong in the labels.
type Draw struct {
	// Spec is what the model gets as its spec.
	Spec any
	// Size is the batch's nominal or expected size, if that is not its number of rows. Padding comes after the samples.
	// A batch with a Size may be empty, with no inputs or no rows: its loss and gradient are zero.
	Size int
	// Population is the size of the data set, if the batch was drawn from it without replacement.
	Population int
	// Independent says that batches are drawn afresh from the Population, as in τ-nice sampling, and not dealt from one
	// shuffle of it.
	Independent bool
	// Inclusion is given under independent (Poisson) sampling. It has, for each row that is not padding, the
	// probability that the sample had of being drawn.
	Inclusion []float64
}

// drawOf describes a batch, with Size filled in, and counts its rows.
func drawOf(batch train.Batch) (draw Draw, rows int, err error) {
	draw = Draw{Spec: batch.Spec}
	if stated, ok := batch.Spec.(*Draw); ok {
		draw = *stated
	}
	if len(batch.Inputs) > 0 {
		if batch.Inputs[0] == nil || batch.Inputs[0].Rank() == 0 {
			return draw, 0, errors.New("the batch's first input must have the samples along its first axis")
		}
		rows = batch.Inputs[0].Shape().Dim(0)
	}
	if draw.Size == 0 {
		draw.Size = rows
	}
	switch {
	case draw.Size < 1:
		err = errors.New("the batch has no samples, and no Draw that gives its expected size")
	case draw.Population < 0:
		err = fmt.Errorf("the batch's Draw has the population %d", draw.Population)
	case len(draw.Inclusion) > rows:
		err = fmt.Errorf("the batch's Draw has %d inclusion probabilities for %d rows", len(draw.Inclusion), rows)
	}
	return draw, rows, err
}
