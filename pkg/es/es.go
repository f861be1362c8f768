// Package es fits the Expected Smoothness model E‖g‖² ≤ 2Aδ + B·G + C, where δ = f − f* and G = ‖∇f‖².
// Online follows a run's steps, and Rolling a series of exact measurements: both give the constants as they are now.
// FitMoments fits one set of constants to a whole table.
package es

import (
	"math"

	"github.com/estune/estune/pkg/chain"
)

// Constants are the A, B and C of the model.
type Constants struct {
	A float64 `json:"A"`
	B float64 `json:"B"`
	C float64 `json:"C"`
}

// SecondMoment is 2Aδ + B·G + C.
func (c Constants) SecondMoment(gap, fullGradNormSq float64) float64 {
	return 2*c.A*gap + c.B*fullGradNormSq + c.C
}

// ForBatch turns the constants of one sample into those of a mean of size independent samples: A/τ, 1 + (B−1)/τ and
// C/τ. This is equation (10) of the paper.
func (c Constants) ForBatch(size float64) Constants {
	return Constants{A: c.A / size, B: 1 + (c.B-1)/size, C: c.C / size}
}

// Unbounded stands for the upper limit of a constant that the data do not bound.
const Unbounded = math.MaxFloat64

// Limit is an upper limit as a Value, which is unknown if there is none.
func Limit(high float64) chain.Value {
	if high < Unbounded {
		return chain.Known(high)
	}
	return chain.Value{}
}

// Fit is an estimate of the constants, with a 90% interval for each.
type Fit struct {
	Best Constants `json:"best"`
	Low  Constants `json:"low"`
	// High may hold Unbounded.
	High Constants `json:"high"`
	// FStar is the f* that A and C refer to.
	FStar float64 `json:"f_star"`
	// Confounded says that the data cannot tell the terms apart: their sum may be known, but not how it is shared.
	Confounded bool `json:"confounded"`
	// Drift is the factor by which slow trends in the residuals have widened the variances. It is 1 while one set of
	// constants describes all the data.
	Drift float64 `json:"drift"`
}

// ForBatch applies Constants.ForBatch to the fit of one sample.
func (f Fit) ForBatch(size float64) Fit {
	high := f.High.ForBatch(size)
	f.Best, f.Low = f.Best.ForBatch(size), f.Low.ForBatch(size)
	f.High = Constants{A: unlessUnbounded(f.High.A, high.A), B: unlessUnbounded(f.High.B, high.B), C: unlessUnbounded(f.High.C, high.C)}
	return f
}

func unlessUnbounded(before, after float64) float64 {
	if before == Unbounded {
		return Unbounded
	}
	return after
}

// SecondMoment is the fit's value at a loss and a G.
func (f Fit) SecondMoment(loss, fullGradNormSq float64) float64 {
	return max(0, f.Best.SecondMoment(loss-f.FStar, fullGradNormSq))
}
