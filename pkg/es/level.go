package es

import (
	"math"

	"github.com/estune/estune/pkg/chain"
)

// level follows the loss, G and the noise as they are now. Every step tells the size of their sum, E‖g‖² = G + noise/τ,
// so the noise samples, which may be rare, have only to say how it is shared.
type level struct {
	// Loss, Second and Euclidean are short running means of the loss, and of ‖g‖² in the metric and without it. The
	// norms are for Batch independent samples.
	Loss      float64    `json:"loss"`
	Second    float64    `json:"second"`
	Euclidean float64    `json:"euclidean"`
	Batch     float64    `json:"batch"`
	Steps     float64    `json:"steps"`
	Norm      MetricNorm `json:"norm"`

	// Grad and Noise are running means of the samples, each relative to the size of the gradient at its time. So a fall
	// by orders, or a spike, weighs no more than any other stretch of the run.
	Grad  float64 `json:"grad"`
	Noise float64 `json:"noise"`
	// Scatter is the variance of a sample's noise over its squared mean: near 0 in many dimensions, and 2 for a probe in one.
	Scatter float64 `json:"scatter"`
	// GradSq is the mean of the squares behind Grad, and Share the sum of the squared weights in that mean.
	GradSq float64 `json:"grad_sq"`
	Share  float64 `json:"share"`
	// Heat is the mean, at those samples, of the step size over the batch size. Step is that of the latest.
	Heat    float64 `json:"heat"`
	Samples int     `json:"samples"`
	Step    int64   `json:"step"`
}

const (
	// Both kinds of mean cover 1/levelDivisor of the run: the steps' at most recentSteps steps, and the samples' at most
	// sampleSteps, but at least fewestSamples samples, and more if those scatter.
	levelDivisor             = 10
	recentSteps, sampleSteps = 20, 400
	fewestSamples            = 3
	scatterSamples           = 12
	// largestNoiseScale stands for a G that is exactly 0.
	largestNoiseScale = 1e12
)

// resize changes the batch size, and returns the factor by which that changes E‖g‖².
func (l *level) resize(batch float64) (factor float64) {
	if factor = 1; l.Batch > 0 {
		factor = (1 + l.scale()/batch) / (1 + l.scale()/l.Batch)
	}
	l.Second, l.Euclidean, l.Batch = factor*l.Second, factor*l.Euclidean, batch
	return factor
}

// window is the number of steps that the means of the steps cover.
func (l *level) window() float64 { return min(l.Steps, 1+l.Steps/levelDivisor, recentSteps) }

// addStep returns the step's ‖g‖² in the metric.
func (l *level) addStep(in *chain.Input) float64 {
	l.Steps++
	loss, second := in.Observation.Loss, l.Norm.Of(in)
	weight := 1 / l.window()
	if l.Second == 0 {
		l.Second = second
	} else if limit := outlier * outlier * l.Second; second > limit {
		// A spike is drawn toward the means. A lasting change gets through in a few steps.
		weight *= limit / second
	}
	l.Loss += weight * (loss - l.Loss)
	l.Second = (1-weight)*l.Second + weight*second
	l.Euclidean = (1-weight)*l.Euclidean + weight*in.Observation.GradNormSq
	return second
}

func (l *level) addSample(in *chain.Input, r *Row) {
	own := math.Abs(r.FullGradNormSq) + r.Moment/l.Batch
	size := min(outlier*own, max(l.Second, own/outlier))
	if !(size > 1/largest) {
		return
	}
	l.Samples = min(l.Samples+1, sampleSteps)
	elapsed := float64(max(1, in.Step-l.Step)) / min(sampleSteps, float64(in.Step)/levelDivisor+1)
	weight := max(1/float64(l.Samples), min(1/(fewestSamples*(1+2*l.Scatter)), elapsed))
	grad, noise := r.FullGradNormSq/size, r.Moment/size
	if sum := noise + l.Noise; l.Samples > 1 && sum > 0 {
		// The miss is taken relative to the two's mean, which bounds it and about halves it at the most.
		miss := (noise - l.Noise) / sum
		l.Scatter += (4*miss*miss - l.Scatter) / float64(min(l.Samples-1, scatterSamples))
	}
	l.Grad += weight * (grad - l.Grad)
	l.Noise += weight * (noise - l.Noise)
	l.GradSq += weight * (grad*grad - l.GradSq)
	l.Heat += weight * (in.LastStepSize/l.Batch - l.Heat)
	l.Share = (1-weight)*(1-weight)*l.Share + weight*weight
	l.Step = in.Step
}

// isKnown reports whether there has been a noise sample.
func (l *level) isKnown() bool { return l.Samples > 0 }

// scale is the noise scale at the time of the samples. Their mean of G is made positive smoothly: it stays as it is
// when well above its standard error, becomes most of that error when it is 0, and less below.
func (l *level) scale() float64 {
	variance := l.GradSq
	if l.Share < 1 {
		variance = max(0, l.GradSq-l.Grad*l.Grad) * l.Share / (1 - l.Share)
	}
	if l.Noise == 0 {
		return 0
	}
	return min(largestNoiseScale, 2*l.Noise/max(0, l.Grad+math.Sqrt(l.Grad*l.Grad+2*variance)))
}

// signal is G/E‖g‖².
func (l *level) signal() float64 { return 1 / (1 + l.scale()/l.Batch) }

// row is the recent loss, G and noise of one sample.
func (l *level) row() Row {
	scale := l.scale()
	grad := l.Second / (1 + scale/l.Batch)
	return Row{Loss: l.Loss, FullGradNormSq: grad, Moment: scale * grad, Weight: 1}
}

// noiseScale returns tr Σ/G, and G. Where G cannot be told from 0, the scale is about the least that the samples allow.
//
// A run that bounces about a valley has a G of its own making: η·L/2 of E‖g‖², as each step undoes on average what it
// gains. When the step decays, that part falls with it, long before enough samples could show it. So it is scaled down
// here, with room for a curvature twice that given. If that is unknown, all of G counts.
func (l *level) noiseScale(in *chain.Input, curvature chain.Value) (scale, fullGradNormSq float64) {
	scale = l.scale()
	if heat := in.LastStepSize / l.Batch; heat > 0 && heat < l.Heat && scale > 0 {
		bouncing := 1.0
		if smoothness, ok := curvature.Get(); ok {
			bouncing = min(1, l.Heat*in.Observation.Optimizer.Gain()*smoothness*(l.Batch+scale))
		}
		scale = min(largestNoiseScale, scale/(1-bouncing*(1-heat/l.Heat)))
	}
	return scale, l.Second / (1 + scale/l.Batch)
}
