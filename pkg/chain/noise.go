package chain

import "math"

// cancellation is the share of a batch's noise under which an estimate of G is only the rounding of float32 sums.
// That rounding grows with the noise, so a fit would take it for a huge B, and the cap would stop training.
const cancellation = 1e-4

// NoiseSample is one unbiased measurement of the two sides of E‖g‖² = G + Noise/τ, in the optimizer's metric.
// Single samples of G are often negative: average first and clamp afterwards.
type NoiseSample struct {
	// Parts counts the independent gradients behind the sample. It is 0 if the step has no sample.
	Parts int `json:"parts"`
	// Loss is the mean loss of those gradients' samples.
	Loss float64 `json:"loss"`
	// FullGradNormSq estimates G = ‖∇f‖².
	FullGradNormSq float64 `json:"full_grad_norm_sq"`
	// Noise estimates τ·E‖g − ∇f‖² for the batch size τ. With replacement that is tr Σ, the noise of one sample.
	Noise float64 `json:"noise"`
}

// IsKnown reports whether the step has a sample.
func (s NoiseSample) IsKnown() bool { return s.Parts > 0 }

// lastBatch is what a probe and the plugins need of the update before.
type lastBatch struct {
	Size     int     `json:"size"`
	Loss     float64 `json:"loss"`
	StepSize float64 `json:"step_size,omitzero"`
}

// estimateNoise takes the best source that the observation has: a stated variance, parts, or a probe.
func estimateNoise(o *Observation, last lastBatch) NoiseSample {
	size := float64(o.BatchSize)
	second, hasSecond := o.SecondMoment().Get()
	var perPopulation float64
	if o.Population > 0 {
		perPopulation = 1 / float64(o.Population)
	}
	// Without replacement the variance of a mean of τ is S²·(1/τ − 1/n), with S² the spread of one sample.
	unsampled := max(0, 1-size*perPopulation)

	sample := NoiseSample{Parts: o.Parts, Loss: o.Loss}
	switch {
	case hasSecond && o.GradVariance.known:
		sample.Parts = max(o.Parts, 2)
		sample.Noise = size * o.GradVariance.number
		sample.FullGradNormSq = second - o.GradVariance.number
	case hasSecond && o.PartNormSq.known && o.Parts > 1:
		// A part of nⱼ samples has E‖gⱼ‖² = G + S²/nⱼ, so the weighted mean is G + Parts·S²/τ whatever the sizes.
		spread := size * max(0, o.PartNormSq.number-second) / float64(o.Parts-1)
		sample.Noise = spread * unsampled
		sample.FullGradNormSq = second - sample.Noise/size
	case o.Probe.Cross.known && o.Probe.DifferenceSq.known && last.Size > 0:
		spread := o.Probe.DifferenceSq.number / (1/size + 1/float64(last.Size))
		sample = NoiseSample{Parts: 2, Loss: o.Loss/2 + last.Loss/2, Noise: spread * unsampled}
		// Two batches of one epoch share no sample, which correlates them by −S²/n.
		sample.FullGradNormSq = o.Probe.Cross.number + spread*perPopulation
	default:
		return NoiseSample{}
	}
	if math.Abs(sample.FullGradNormSq) < cancellation*sample.Noise/size {
		sample.FullGradNormSq = 0
	}
	if !IsFinite(sample.Noise) || !IsFinite(sample.FullGradNormSq) {
		return NoiseSample{}
	}
	return sample
}
