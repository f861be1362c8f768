// Package schedule has the four step-size schedules of the ES analysis.
package schedule

import (
	"fmt"
	"math"
	"slices"
)

// Kind names a schedule.
type Kind string

// The schedules, as factors on η at step k of K.
const (
	Constant   Kind = "constant"   // 1
	Harmonic   Kind = "harmonic"   // 1/(k+1)
	Polynomial Kind = "polynomial" // (k+1)^−α
	Cosine     Kind = "cosine"     // (1 + cos(πk/K))/2
)

// DefaultPower is the polynomial schedule's usual α, at which its rate is best.
const DefaultPower = 0.5

// Kinds lists the schedules.
func Kinds() []Kind { return []Kind{Constant, Harmonic, Polynomial, Cosine} }

// Validate returns an error if k is not a schedule.
func (k Kind) Validate() error {
	if !slices.Contains(Kinds(), k) {
		return fmt.Errorf("unknown schedule %q; the schedules are %v", string(k), Kinds())
	}
	return nil
}

// Factor is the share of the full step size at the given step, counted from 0, of total. Only Polynomial reads
// power, and only Cosine reads total.
func (k Kind) Factor(step, total, power float64) float64 {
	switch k {
	case Harmonic:
		return 1 / (step + 1)
	case Polynomial:
		return math.Pow(step+1, -power)
	case Cosine:
		return (1 + math.Cos(math.Pi*min(step/total, 1))) / 2
	default:
		return 1
	}
}
