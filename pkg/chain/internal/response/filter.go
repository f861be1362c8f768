package response

import "math"

// decays are those of the moving averages that an optimizer's momentum is compared with.
var decays = averages{0.5, 0.7, 0.8, 0.9, 0.95, 0.97, 0.98, 0.99}

// averages has a number for each moving average.
type averages [8]float64

// The fit covers the last 1/fitDivisor of the run, and at most fitSteps.
const fitDivisor, fitSteps = 4, 200

// freshShares are the weights of the newest of so many gradients, in averages that are corrected for their start at zero.
func freshShares(count float64) (shares averages) {
	for b, decay := range decays {
		shares[b] = (1 - decay) / (1 - math.Pow(decay, max(1, count)))
	}
	return shares
}

// products are the sums for a regression of the update u on the gradient g and on each of its averages m.
type products struct {
	GG float64  `json:"gg"`
	GU float64  `json:"gu"`
	GM averages `json:"gm"`
	MM averages `json:"mm"`
	MU averages `json:"mu"`
}

func (p *products) add(scale, g float64, means *averages, u float64) {
	g *= scale
	p.GG, p.GU = p.GG+g*g, p.GU+g*u
	for b, m := range means {
		m *= scale
		p.GM[b], p.MM[b], p.MU[b] = p.GM[b]+g*m, p.MM[b]+m*m, p.MU[b]+m*u
	}
}

// blend moves the sums toward scale times another's.
func (p *products) blend(fresh, scale float64, other *products) {
	toward := func(sum *float64, x float64) { *sum += fresh * (scale*x - *sum) }
	toward(&p.GG, other.GG)
	toward(&p.GU, other.GU)
	for b := range decays {
		toward(&p.GM[b], other.GM[b])
		toward(&p.MM[b], other.MM[b])
		toward(&p.MU[b], other.MU[b])
	}
}

// total bounds each of the sums.
func (p *products) total() float64 {
	sum := p.GG
	for _, mm := range p.MM {
		sum += mm
	}
	return sum
}

// filter is (1 − Share)·g + Share·m, for one of the averages. That is heavy-ball momentum at a Share of 1, and
// Nesterov's or Lion's below it.
type filter struct {
	Average  uint8    `json:"average"`
	Share    float64  `json:"share"`
	Products products `json:"products"`
}

func (f *filter) of(g float64, means *averages) float64 {
	return g + f.Share*(means[int(f.Average)%len(means)]-g)
}

// lag is the mean age of the gradients in the filter.
func (f *filter) lag() float64 {
	return f.Share / (1 - decays[int(f.Average)%len(decays)])
}

// alternating is the gain for a gradient that changes sign on every step.
func (f *filter) alternating(count float64) float64 {
	gains := freshShares(count)
	for b, share := range gains {
		gains[b] = share / (2 - share)
	}
	return f.of(1, &gains)
}

// fit adds one step's products, whose updates had this sum of squares, and takes the filter that explains the most.
func (f *filter) fit(step *products, updateSq, earlier float64) {
	p := &f.Products
	p.blend(1/min(fitSteps, 1+earlier/fitDivisor), 1/updateSq, step)
	f.Share = 0
	best := max(0, p.GU) * p.GU / p.GG
	for b := range decays {
		direct, averaged := max(0, p.GU*p.MM[b]-p.MU[b]*p.GM[b]), max(0, p.MU[b]*p.GG-p.GU*p.GM[b])
		s := averaged / (direct + averaged)
		along, length := (1-s)*p.GU+s*p.MU[b], (1-s)*(1-s)*p.GG+2*s*(1-s)*p.GM[b]+s*s*p.MM[b]
		if explained := max(0, along) * along / length; explained > (1+1e-9)*best {
			best, f.Average, f.Share = explained, uint8(b), s
		}
	}
}
