package bench

import (
	"context"
	"errors"
	"math"

	"github.com/estune/estune/pkg/schedule"
)

const (
	// warmUpShare of a swept run is a linear warm-up.
	warmUpShare = 0.05
	// sweepMargin is how many rates on each side of the best must have been tried.
	sweepMargin = 2
	// While every rate diverges, the sweep goes down as far as 2^lowestPower.
	lowestPower = -20
)

// The method names of the baseline's runs, by their decay.
const cosineSweep, linearSweep = "sweep", "sweep-linear"

// rates is a schedule of the baseline. The zero value has no rate.
type rates struct {
	peak     float64
	isLinear bool
}

func (r rates) at(step, steps int) float64 {
	k, n := float64(step), float64(steps)
	decay := schedule.Cosine.Factor(k, n, 0)
	if r.isLinear {
		decay = min(1, (n-k)/((1-warmUpShare)*n))
	}
	return r.peak * min(1, (k+1)/(warmUpShare*n)) * decay
}

// sweep widens a grid of rates, a factor of 2 apart, until the best is well inside it. A rate scores by its better decay.
func (c *contest) sweep(ctx context.Context) (rates, Score, error) {
	scores, isLinear := map[int]Score{}, map[int]bool{}
	centre := map[string]int{sgd: -2, momentum: -4, adamW: -6, rmsProp: -7, lion: -9, muon: -6}[c.task.Optimizer]
	for moved := true; moved; {
		moved = false
		for _, power := range []int{centre, centre - 1, centre + 1, centre - sweepMargin, centre + sweepMargin} {
			if _, tried := scores[power]; !tried {
				peak := math.Exp2(float64(power))
				cosine, cosineErr := c.runSeeds(ctx, method{Name: cosineSweep}, rates{peak, false})
				linear, linearErr := c.runSeeds(ctx, method{Name: linearSweep}, rates{peak, true})
				if err := errors.Join(cosineErr, linearErr); err != nil {
					return rates{}, Score{}, err
				}
				if scores[power], isLinear[power] = cosine, linear.Loss < cosine.Loss; isLinear[power] {
					scores[power] = linear
				}
			}
			if scores[power].Loss < scores[centre].Loss || scores[centre].Diverged > 0 && lowestPower < power && power < centre {
				centre, moved = power, true
			}
		}
	}
	if scores[centre].Diverged > 0 {
		return rates{}, Score{}, errors.New("every rate of the sweep diverged")
	}
	return rates{math.Exp2(float64(centre)), isLinear[centre]}, scores[centre], nil
}

func isSweep(m method) bool { return m.Name == cosineSweep || m.Name == linearSweep }
