package bound

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/estune/estune/cmd/internal/table"
	"github.com/estune/estune/pkg/sampler"
	"github.com/estune/estune/pkg/theory"
)

// Sampling asks for Proposition 1's constants in place of given ones.
type Sampling struct {
	// Sampler is Replacement if it is empty.
	Sampler sampler.Kind
	// Smoothness holds each sample's Lᵢ. If it is empty, each of Samples samples has the request's L.
	Smoothness    []float64
	Samples       int
	Heterogeneity float64
	// Probabilities holds qᵢ or pᵢ. If it is nil they are uniform, or with Best those that minimise A.
	Probabilities []float64
	Best          bool
}

const (
	maxSamples     = 10_000_000
	defaultSamples = 50_000
)

// ReadSmoothness reads each sample's Lᵢ from the column smoothness of a table.
func ReadSmoothness(r io.Reader) (values []float64, err error) {
	summary, err := table.Read(r, []string{"smoothness"}, func(row []float64) error {
		if values = append(values, row[0]); len(values) > maxSamples {
			return fmt.Errorf("there are more than %d samples", maxSamples)
		}
		return nil
	})
	if len(summary.Notes) > 0 {
		return nil, fmt.Errorf("every sample needs its smoothness, but %s", summary.Notes[0])
	}
	return values, err
}

func (s *Sampling) isSet() bool {
	return s.Sampler != "" || len(s.Smoothness)+len(s.Probabilities) > 0 || s.Samples != 0 || s.Heterogeneity != 0 || s.Best
}

func (a *Answer) sample(r *Request) (err error) {
	f := theory.FiniteSum{Smoothness: r.Smoothness, Heterogeneity: r.Heterogeneity}
	n := cmp.Or(r.Samples, len(r.Smoothness), len(r.Probabilities), defaultSamples)
	kind, batch, chances := cmp.Or(r.Sampler, sampler.Replacement), max(1, r.Batch), r.Probabilities
	switch {
	case r.A != nil || r.B != nil || r.C != nil:
		return errors.New("the constants A, B and C follow from the sampler; give one or the other")
	case n < 1 || n > maxSamples:
		return fmt.Errorf("there are %d samples; there must be between 1 and %d", n, maxSamples)
	case len(r.Smoothness) == 0:
		f.Smoothness = slices.Repeat([]float64{a.L}, n)
	case len(r.Smoothness) != n:
		return fmt.Errorf("there are %d values of smoothness for %d samples", len(r.Smoothness), n)
	}
	switch kind {
	case sampler.Replacement:
		if r.Best {
			chances = f.BestQ()
		}
		a.Constants, err = f.Replacement(batch, chances)
	case sampler.Independent:
		if chances, err = independentChances(f, r); err == nil {
			a.Constants, err = f.Independent(chances)
		}
	case sampler.Normal, sampler.TauNice:
		if r.Best || chances != nil {
			return fmt.Errorf("the %s sampler is uniform; probabilities are for replacement and independent", kind)
		}
		a.Constants, err = f.TauNice(batch)
	default:
		return fmt.Errorf("unknown sampler %q; the samplers are %v", string(kind), sampler.Kinds())
	}
	if err != nil {
		return err
	}
	if r.Best {
		a.Probabilities = chances
	}
	if kind == sampler.Normal {
		a.Notes = append(a.Notes, "a shuffled epoch's batches depend on one another, which Theorem 1 does not allow; these are the constants of tau-nice")
	}
	a.L, a.Source = or(r.L, f.L()), fmt.Sprintf("Proposition 1, for the %s sampler and %d samples", kind, n)
	return a.Validate()
}

func independentChances(f theory.FiniteSum, r *Request) ([]float64, error) {
	switch {
	case r.Probabilities != nil && r.Batch > 0:
		return nil, errors.New("the probabilities of independent sampling fix the batch size; give one or the other")
	case r.Probabilities != nil:
		return r.Probabilities, nil
	case !r.Best:
		f.Smoothness = slices.Repeat([]float64{1}, len(f.Smoothness)) // Among equal samples the best are uniform.
	}
	return f.BestP(max(1, r.Batch))
}
