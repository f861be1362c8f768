package response

const (
	// The first step moves the weights by about firstMove of their size, or of usualWeight if they have none, whether the
	// update is the gradient or its sign.
	firstMove, usualWeight = 0.002, 0.05
	// The step then grows by trialGrowth at a time until trialSteps have been measured, as some optimizers, such as RAdam,
	// change their nature after a few.
	trialGrowth, trialSteps = 3, 10
	// Weights that stay put may be rounding the update away, so the step grows until plain SGD would move them by
	// visibleMove. It grows no further, as the optimizer may only be waiting.
	visibleMove = 1e-5
	maxTrial    = 1e50
)

// trial is the largest rate that is safe for an optimizer of which little is known.
type trial float64

func (t *trial) advance(weights, grad []float64, hasMoved bool) {
	size := rms(weights)
	if size < usualWeight/100 {
		size = usualWeight
	}
	switch now, g := float64(*t), rms(grad); {
	case now == 0:
		*t = trial(min(maxTrial, firstMove*size/max(1, g)))
	case hasMoved || g > 0 && now*g < visibleMove*size:
		*t = min(maxTrial, trialGrowth**t)
	}
}
