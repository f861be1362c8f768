// Package response measures what an optimizer does with a gradient, from a sample of the weights and the gradient.
//
// It takes the update at rate η to be −η·u, where each uᵢ is a factor cᵢ times a filter of that weight's gradients. The
// filter mixes the gradient with a moving average, which covers momentum in its usual forms. The factors cover
// preconditioners, signs, orthogonalisation and the ratios of parameter groups.
package response

import "math"

const (
	// The sums cover the last 1/sumDivisor of the run and at most sumSteps, and longer while a step brings under leastHits
	// gradients that are not zero.
	sumDivisor, sumSteps, leastHits = 4, 50, 32
	// Weights that move by strayRatio times what is usual, in squares, were moved by something else, unless that happens
	// maxStrays times in a row.
	strayRatio, maxStrays = 1000, 3
	// At least leastShare of an update counts as along each weight's own gradient.
	leastShare = 0.05
	// When a steady gradient turns, momentum carries the weights on. If that is farther than coastSteps of the gradient
	// alone would, as under Lion, the gain counts as that much higher.
	coastSteps = 20
)

// Result describes an optimizer as SGD on a gradient of another length. It is zero, but for Trial, until an update has
// been seen.
type Result struct {
	// Steady and Alternating are the gains for a gradient that stays and for one that changes sign on every step.
	Steady, Alternating float64
	// Alignment is the squared cosine between g and c·g. Only that share of ‖g‖² works against the update.
	Alignment float64
	// Trial is a rate that is safe for any optimizer, or 0 once enough is known of this one.
	Trial float64
}

// estimate is all that outlasts the sample.
type estimate struct {
	// Updates counts the gradients that have entered the optimizer, and Measured those whose update has been seen.
	Updates  float64 `json:"updates"`
	Measured float64 `json:"measured"`
	Strays   int     `json:"strays"`
	Filter   filter  `json:"filter"`
	Trial    trial   `json:"trial"`
	// These are recent means of Σcᵢgᵢ², Σcᵢ²gᵢ², Σgᵢ² and Σuᵢ² over the sample, and of its even share of the whole ‖g‖².
	Response float64 `json:"response"`
	Travel   float64 `json:"travel"`
	Sampled  float64 `json:"sampled"`
	Moved    float64 `json:"moved"`
	Whole    float64 `json:"whole"`
}

func (e *estimate) result() Result {
	if !(e.Response > 0 && e.Travel > 0 && e.Whole > 0) {
		return Result{}
	}
	gain := e.Travel / e.Response
	// The sample may miss the few weights that hold most of ‖g‖². That matters as far as the update is proportional to g.
	inSample := min(1, e.Response/e.Sampled/gain)
	alignment := min(1, e.Response/e.Whole/gain*math.Pow(e.Whole/e.Sampled, inSample*inSample))
	coasting := e.Filter.lag() * math.Sqrt(e.Moved/e.Travel) / coastSteps
	return Result{Steady: gain * max(1, coasting), Alternating: gain * e.Filter.alternating(e.Updates), Alignment: alignment}
}

// Meter follows one optimizer. Call Observe on each step, and then Update if that step is made.
type Meter struct {
	Now    estimate `json:"now"`
	Kept   estimate `json:"kept"`
	Size   int64    `json:"size"`
	Tracks []track  `json:"tracks"`
	// StepSize and GradNormSq are those of the last update. StepSize is 0 once that has been measured.
	StepSize   float64 `json:"step_size"`
	GradNormSq float64 `json:"grad_norm_sq"`
}

// Observe takes the weights and the gradient of a step, and measures the update that led to them.
func (m *Meter) Observe(size int64, weights, grad []float64) Result {
	if size != m.Size || len(m.Tracks) != len(weights) {
		m.Size, m.Tracks, m.StepSize = size, make([]track, len(weights)), 0
	}
	e, before := &m.Now, m.Now
	if m.StepSize > 0 && m.isOwnMove(weights) && !m.measure(weights) {
		*e = before
		clear(m.Tracks)
	}
	m.StepSize = 0
	r := e.result()
	if e.Measured < trialSteps || r.Steady == 0 {
		e.Trial.advance(weights, grad, e.Measured > before.Measured)
		r.Trial = float64(e.Trial)
	}
	return r
}

// isOwnMove is false if the weights have not moved, or have been pruned, reset or replaced.
func (m *Meter) isOwnMove(weights []float64) bool {
	e := &m.Now
	var moved, sampled float64
	for i := range m.Tracks {
		t := &m.Tracks[i]
		update := (t.Weight - weights[i]) / m.StepSize
		moved, sampled = moved+update*update, sampled+t.Grad*t.Grad
	}
	if e.Measured >= trialSteps && e.Strays < maxStrays && moved > strayRatio*max(e.Moved, e.Travel/e.Sampled*sampled) {
		e.Strays++
		return false
	}
	e.Strays = 0
	return moved > 0
}

// measure returns false after an overflow.
func (m *Meter) measure(weights []float64) bool {
	e := &m.Now
	fresh := 1 / min(sumSteps, 1+e.Measured/sumDivisor)
	var fit products
	var response, travel, sampled, moved, explained, predicted, hits, all float64
	for i := range m.Tracks {
		t := &m.Tracks[i]
		update, filtered, g := (t.Weight-weights[i])/m.StepSize, e.Filter.of(t.Grad, &t.Means), t.Grad
		t.UpdateSq += fresh * (update*update - t.UpdateSq)
		t.FilteredSq += fresh * (filtered*filtered - t.FilteredSq)
		if all += t.UpdateSq; t.FilteredSq < 1e-200 {
			continue
		}
		c := math.Sqrt(t.UpdateSq / t.FilteredSq)
		fit.add(c, g, &t.Means, update)
		response, travel, sampled = response+c*g*g, travel+c*g*c*g, sampled+g*g
		explained, predicted, moved = explained+update*filtered, predicted+c*filtered*filtered, moved+update*update
		if g != 0 {
			hits++
		}
	}
	if moved > 0 && predicted > 0 {
		e.Filter.fit(&fit, moved, e.Measured)
		e.Measured++
		fresh = max(1/e.Measured, fresh*min(1, (hits+1)/min(leastHits, float64(len(weights)))))
		// An update that mixes the weights, as Muon's does, is only partly along each one's own gradient.
		e.Response += fresh * (max(leastShare, min(1, explained/predicted))*response - e.Response)
		e.Travel += fresh * (travel - e.Travel)
		e.Sampled += fresh * (sampled - e.Sampled)
		e.Moved += fresh * (moved - e.Moved)
		e.Whole += fresh * (m.GradNormSq*float64(len(weights))/float64(m.Size) - e.Whole)
	}
	r := e.result()
	return all+e.Response+e.Travel+e.Moved+e.Filter.Products.total() < 1e300 && r.Steady+r.Alternating+r.Alignment < 1e50
}

// Update says that the step is made, with this gradient and rate.
func (m *Meter) Update(weights, grad []float64, gradNormSq, stepSize float64) {
	m.Now.Updates++
	fresh := freshShares(m.Now.Updates)
	for i := range m.Tracks {
		t := &m.Tracks[i]
		t.Weight, t.Grad = weights[i], grad[i]
		for b := range t.Means {
			t.Means[b] += fresh[b] * (grad[i] - t.Means[b])
		}
	}
	m.StepSize, m.GradNormSq = stepSize, gradNormSq
}

// Keep remembers the estimate.
func (m *Meter) Keep() { m.Kept = m.Now }

// GoBack returns to what Keep remembered. The gradients since then are of weights that the run has left.
func (m *Meter) GoBack() { m.Now, m.Tracks, m.StepSize = m.Kept, nil, 0 }
