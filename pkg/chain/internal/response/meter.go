// Package response measures what an optimizer does with a gradient, from a sample of the weights and the gradient.
//
// It takes the update at rate η to be −η·u, where each uᵢ is a factor cᵢ times a filter of that weight's gradients. The
// filter mixes the gradient with a moving average, which covers momentum in all its usual forms. The factors cover preconditioners,
// signs, orthogonalisation and the ratios of parameter groups.
package response

import "math"

const (
	sampleSize = 1024
	// The sums over the sample cover the last 1/sumDivisor of the run and at most sumSteps, but leastHits gradients that
	// are not zero.
	sumDivisor, sumSteps, leastHits = 4, 50, 32

	// The first step moves the weights by about trialMove of their size, or of usualWeight if they have none. The step may
	// then grow by trialGrowth at a time, until trialSteps have been measured.
	trialMove, usualWeight, trialGrowth, trialSteps = 0.002, 0.05, 3, 10
)

var Gauge, Flip = 0, 0.98

// Count is the length of the sample of so many weights.
func Count(size int64) int { return int(max(0, min(size, sampleSize))) }

// Places takes one weight from each of equal stretches. The golden ratio keeps it from falling in step with a matrix's rows.
func Places(size int64) []int64 {
	places := make([]int64, Count(size))
	for j := range places {
		_, offset := math.Modf(float64(j) * math.Phi)
		from, to := int64(j)*size/int64(len(places)), int64(j+1)*size/int64(len(places))
		places[j] = from + int64(offset*float64(to-from))
	}
	return places
}

// Result describes an optimizer as one with a preconditioner P. It is zero, but for Trial, until an update has been seen.
type Result struct {
	// Steady and Alternating are the filter's gains for a gradient that stays and for one that changes sign on every step.
	Steady, Alternating float64
	// GradScale is gᵀP⁻¹g/‖g‖², and DistanceScale is dᵀPd/‖d‖².
	GradScale, DistanceScale float64
	// Trial is the largest rate that is safe for any optimizer, or 0 once enough is known of this one.
	Trial float64
}

// estimate is all that outlasts the sample.
type estimate struct {
	// Updates counts the gradients that have entered the optimizer, and Measured those whose update has been seen.
	Updates  float64 `json:"updates"`
	Measured float64 `json:"measured"`
	Filter   filter  `json:"filter"`
	// Response is the recent mean of Σcᵢgᵢ², Travel that of Σcᵢ²gᵢ², Sampled that of Σgᵢ², and Whole that of ‖g‖².
	Response float64 `json:"response"`
	Travel   float64 `json:"travel"`
	Sampled  float64 `json:"sampled"`
	Whole    float64 `json:"whole"`
	Trial    float64 `json:"trial"`
}

// Meter follows one optimizer. Call Observe on each step, and then Update if that step is made.
type Meter struct {
	Now  estimate `json:"now"`
	Kept estimate `json:"kept"`
	Size int64    `json:"size"`
	// Tracks, StepSize and GradNormSq are as of the last update. StepSize is 0 once that has been measured.
	Tracks     []track `json:"tracks"`
	StepSize   float64 `json:"step_size"`
	GradNormSq float64 `json:"grad_norm_sq"`
}

// track is the history of one weight.
type track struct {
	Weight float64  `json:"x"`
	Grad   float64  `json:"g"`
	Means  averages `json:"m"`
	// UpdateSq and FilteredSq are recent means, whose ratio is cᵢ².
	UpdateSq   float64 `json:"u"`
	FilteredSq float64 `json:"f"`
}

// Observe takes the weights and the gradient of a step, and measures the update that led to them.
func (m *Meter) Observe(size int64, weights, grad []float64) Result {
	if size != m.Size || len(m.Tracks) != len(weights) {
		m.Size, m.Tracks, m.StepSize = size, make([]track, len(weights)), 0
	}
	if m.StepSize > 0 {
		m.measure(weights)
		m.StepSize = 0
	}
	e := &m.Now
	if e.Trial == 0 {
		scale := rms(weights)
		if scale < usualWeight/100 {
			scale = usualWeight
		}
		e.Trial = trialMove * scale / max(1, rms(grad))
	}
	r := e.result(size)
	if e.Measured < trialSteps || r.Steady == 0 {
		r.Trial = e.Trial
	}
	return r
}

func (e *estimate) result(size int64) Result {
	if !(e.Response > 0 && e.Travel > 0 && e.Whole > 0) {
		return Result{}
	}
	// The sample may miss the few weights that hold most of ‖g‖². That matters as far as the update is proportional to g.
	alignment := min(1, e.Response/e.Sampled*(e.Response/e.Travel))
	missed := math.Pow(e.Whole/e.Sampled, alignment*alignment)
	response, travel := e.Response*missed, e.Travel*missed
	gain := [...]float64{math.Sqrt(travel / float64(size)), travel / response, 1}[Gauge]
	return Result{
		Steady: gain, Alternating: gain * e.Filter.alternating(e.Updates),
		GradScale: response / e.Whole / gain, DistanceScale: gain * response / travel,
	}
}

func (m *Meter) measure(weights []float64) {
	e := &m.Now
	fresh := 1 / min(sumSteps, 1+e.Measured/sumDivisor)
	var fit products
	var response, travel, sampled, explained, predicted, moved, hits float64
	for i := range m.Tracks {
		t := &m.Tracks[i]
		update, filtered, g := (t.Weight-weights[i])/m.StepSize, e.Filter.of(t.Grad, &t.Means), t.Grad
		t.UpdateSq += fresh * (update*update - t.UpdateSq)
		t.FilteredSq += fresh * (filtered*filtered - t.FilteredSq)
		if t.FilteredSq < 1e-200 {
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
	if hits > 0 && e.Measured < trialSteps {
		e.Trial = min(trialGrowth*e.Trial, 1e100)
	}
	if !(moved > 0 && predicted > 0) {
		return
	}
	e.Filter.fit(&fit, moved, e.Measured)
	e.Measured++
	fresh = max(1/e.Measured, min(fresh, (hits+1)/min(leastHits, float64(len(weights)))/sumSteps+hits/leastHits))
	// An update that mixes the weights, as Muon's does, is only partly along each one's own gradient.
	share, perPlace := max(0.05, min(1, explained/predicted)), float64(m.Size)/float64(len(weights))
	e.Response += fresh * (share*response*perPlace - e.Response)
	e.Travel += fresh * (travel*perPlace - e.Travel)
	e.Sampled += fresh * (sampled*perPlace - e.Sampled)
	e.Whole += fresh * (m.GradNormSq - e.Whole)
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

func rms(values []float64) float64 {
	var sum float64
	for _, x := range values {
		sum += x * x
	}
	return math.Sqrt(sum / float64(len(values)))
}
