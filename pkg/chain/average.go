package chain

import "fmt"

// Average is how one update takes part in an average of the weights. The zero Average is none, and ends any so far.
//
// The loop keeps one more vector, the lead: how far its weights are ahead of their average. It starts at zero, and
// again after GoBack. With d what the optimizer adds to the weights when it is run with no momentum, an update is
//
//	weights ← weights + Push·lead + d
//	lead    ← (1 − Fade)·(lead + d)
//
// So the weights are always ones to evaluate or save, and whatever else changes them between updates stays as it is.
// The update is stable on a parabola for every step size under 2/L, as plain SGD's is.
type Average struct {
	// Push is between −1, which moves the weights onto their average, and 1.
	Push float64 `json:"push"`
	// Fade is the newest weights' share of the average: above 0 and at most 1.
	Fade float64 `json:"fade"`
}

// IsSet reports whether the update is averaged.
func (a Average) IsSet() bool { return a != Average{} }

func (a Average) check(role Role) error {
	switch {
	case !a.IsSet():
	case role != StepScheduler:
		return fmt.Errorf("a %s cannot average the weights", role)
	case !(a.Push >= -1 && a.Push <= 1 && a.Fade > 0 && a.Fade <= 1):
		return fmt.Errorf("it gave an average with a push of %g and a fade of %g", a.Push, a.Fade)
	}
	return nil
}

// OwnUnits is the decided step size as the loop's optimizer would count it, with its momentum.
func (in *Input) OwnUnits() float64 {
	return in.Decision.StepSize * (in.Update().Gain() / in.Observation.Optimizer.Gain())
}

// Update describes the update that the decision so far asks for: the loop's optimizer, less its momentum if it is averaged.
func (in *Input) Update() Optimizer {
	if in.Decision.Average.IsSet() {
		return Optimizer{Preconditioned: in.Observation.Optimizer.Preconditioned}
	}
	return in.Observation.Optimizer
}
