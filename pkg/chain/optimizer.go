package chain

import (
	"errors"
	"fmt"
)

// Optimizer describes the update m ← Momentum·m + (1−Dampening)·g, x ← x − η·P⁻¹m. The zero Optimizer is plain
// SGD. Adam has Momentum = Dampening = β₁ and is Preconditioned. Any other is Measured.
type Optimizer struct {
	Momentum       float64 `json:"momentum,omitzero"`
	Dampening      float64 `json:"dampening,omitzero"`
	Nesterov       bool    `json:"nesterov,omitzero"`
	Preconditioned bool    `json:"preconditioned,omitzero"`

	// Measured stands in for all of the above, for any optimizer whose update is proportional to its rate. The loop
	// reports Euclidean norms and a sample in Observation.Raw. Plugins see the fields below. Unless the update
	// is along the gradient they also see Preconditioned, with a metric that scales gradients and leaves distances alone.
	Measured bool `json:"measured,omitzero"`
	// SteadyGain and AlternatingGain are how far a gradient moves the weights, relative to plain SGD, if it stays the same
	// and if it changes sign on every step. They are 0 until an update has been seen.
	SteadyGain      float64 `json:"steady_gain,omitzero"`
	AlternatingGain float64 `json:"alternating_gain,omitzero"`
	// TrialStep is a step size that is safe while little has been seen of the optimizer. It is 0 afterwards.
	TrialStep float64 `json:"trial_step,omitzero"`
}

// Gain is how far a steady gradient moves the weights, relative to plain SGD with the same step size.
func (o Optimizer) Gain() float64 {
	if o.SteadyGain > 0 {
		return o.SteadyGain
	}
	return (1 - o.Dampening) / (1 - o.Momentum)
}

// StabilityLimit is the largest product of step size and curvature that is stable on a quadratic. A step that is too
// large overshoots, so that the gradient changes sign each time: the limit is 2 over the gain for such a gradient.
func (o Optimizer) StabilityLimit() float64 {
	if o.AlternatingGain > 0 {
		return 2 / o.AlternatingGain
	}
	limit := 2 * (1 + o.Momentum) / (1 - o.Dampening)
	if o.Nesterov {
		limit /= 1 + 2*o.Momentum
	}
	return limit
}

func (o Optimizer) validate() error {
	if !(o.Momentum >= 0 && o.Momentum < 1 && o.Dampening >= 0 && o.Dampening < 1) {
		return fmt.Errorf("momentum is %g and dampening %g; each must be at least 0 and below 1", o.Momentum, o.Dampening)
	}
	if !(min(o.SteadyGain, o.AlternatingGain, o.TrialStep) >= 0 && usable(o.TrialStep)) {
		return errors.New("an optimizer's gains and trial step must be finite and not negative")
	}
	return nil
}
