package es

import "github.com/estune/estune/pkg/chain"

// EffectiveBatch is the number of independent samples whose mean is as noisy as the observation's batch. Drawing
// without replacement makes that more than the batch's size.
func EffectiveBatch(o *chain.Observation) float64 {
	size := float64(o.BatchSize)
	if o.Population > o.BatchSize {
		return size / (1 - size/float64(o.Population))
	}
	return size
}

// NoiseRow is a step's noise sample as a Row, with the noise of one sample as its Moment.
func NoiseRow(in *chain.Input) Row {
	sample := &in.Noise
	return Row{
		Loss: sample.Loss, FullGradNormSq: sample.FullGradNormSq, Weight: float64(max(1, sample.Parts-1)),
		Moment: max(0, sample.Noise) * EffectiveBatch(&in.Observation) / float64(in.Observation.BatchSize),
	}
}
