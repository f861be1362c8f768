package es

import "github.com/estune/estune/pkg/chain"

// MetricNorm gives ‖g‖² in the optimizer's metric on every step, though a loop measures that only now and then.
type MetricNorm struct {
	// Metric and Euclidean are recent means of ‖g‖² over the steps that had both, the latest at MomentStep. Their ratio
	// converts the steps between, so that no rare batch is missed.
	Metric     float64 `json:"metric"`
	Euclidean  float64 `json:"euclidean"`
	MomentStep int64   `json:"moment_step"`
}

// The ratio remembers 1/ratioDivisor of the run, and at most ratioSteps.
const ratioDivisor, ratioSteps = 8, 50

// Of returns the step's ‖g‖², or 0 before the metric has been measured.
func (m *MetricNorm) Of(in *chain.Input) float64 {
	euclidean := in.Observation.GradNormSq
	second, isMeasured := in.Observation.SecondMoment().Get()
	switch {
	case !isMeasured && m.Euclidean > 0:
		return min(euclidean/m.Euclidean, chain.MaxMagnitude) * m.Metric
	case second > 0:
		weight := min(1, float64(in.Step-m.MomentStep)/min(ratioSteps, float64(in.Step)/ratioDivisor+1))
		if m.Euclidean == 0 {
			weight = 1
		}
		m.Metric, m.Euclidean = (1-weight)*m.Metric+weight*second, (1-weight)*m.Euclidean+weight*euclidean
		m.MomentStep = in.Step
	}
	return second
}
