package response

import "math"

// decays are those of the moving averages. The first is the gradient itself.
var decays = terms{0, 0.5, 0.8, 0.9, 0.95, 0.99}

// terms has a number for each moving average.
type terms [6]float64

const (
	// The fit covers the last 1/fitDivisor of the run, and at most fitSteps.
	fitDivisor, fitSteps = 4, 200
	// The fit starts from the last one, so a few sweeps of coordinate descent keep up with it.
	sweeps = 20
)

// freshShares are the weights of the newest of so many gradients, in averages that are corrected for their start at zero.
func freshShares(count float64) (shares terms) {
	for b, decay := range decays {
		shares[b] = (1 - decay) / (1 - math.Pow(decay, max(1, count)))
	}
	return shares
}

// equations are the normal equations of the update on the scaled averages. Only Gram's lower half is filled.
type equations struct {
	Gram  [len(decays)]terms `json:"gram"`
	Cross terms              `json:"cross"`
}

func (e *equations) add(scale float64, means *terms, update float64) {
	for a, mean := range means {
		e.Cross[a] += scale * mean * update
		mean *= scale * scale
		for b := range a + 1 {
			e.Gram[a][b] += mean * means[b]
		}
	}
}

// filter is the mix of moving averages that best predicts the updates.
type filter struct {
	// Shares add up to 1, less that of the gradient itself, so that the zero filter has no momentum.
	Shares    terms     `json:"shares"`
	Equations equations `json:"equations"`
}

func (f *filter) of(means *terms) float64 {
	sum := means[0]
	for b := 1; b < len(means); b++ {
		sum += f.Shares[b] * (means[b] - means[0])
	}
	return sum
}

// alternating is the gain for a gradient that changes sign on every step.
func (f *filter) alternating(count float64) float64 {
	gains := freshShares(count)
	for b, share := range gains {
		gains[b] = share / (2 - share)
	}
	return f.of(&gains)
}

// fit adds one step's equations, whose updates had this sum of squares, and solves for shares that are not negative.
func (f *filter) fit(step *equations, updateSq, earlier float64) {
	e, fresh, shares := &f.Equations, 1/min(fitSteps, 1+earlier/fitDivisor), f.Shares
	for a := range shares {
		e.Cross[a] += fresh * (step.Cross[a]/updateSq - e.Cross[a])
		for b := range a + 1 {
			e.Gram[a][b] += fresh * (step.Gram[a][b]/updateSq - e.Gram[a][b])
		}
	}
	shares[0] = f.of(&terms{1})
	for range sweeps {
		for a := range shares {
			miss := e.Cross[a]
			for b, share := range shares {
				miss -= e.Gram[max(a, b)][min(a, b)] * share
			}
			if e.Gram[a][a] > 0 {
				shares[a] = max(0, shares[a]+miss/e.Gram[a][a])
			}
		}
	}
	var total float64
	for _, share := range shares {
		total += share
	}
	for b := 1; b < len(shares) && total > 0; b++ {
		f.Shares[b] = shares[b] / total
	}
}
