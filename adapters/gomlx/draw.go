package gomlx

import "github.com/estune/estune/adapters/gomlx/internal/pass"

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

func drawOf(spec any) pass.Draw {
	if stated, ok := spec.(*Draw); ok {
		return pass.Draw(*stated)
	}
	return pass.Draw{Spec: spec}
}
