package progress

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

const (
	// momentWindow is the memory of the recent second moment, in updates.
	momentWindow = 50
	// After settleSteps a squared norm counts as at most outlier times the largest so far. The rare batches that carry
	// a signal are under that, and a lasting change comes through in a few steps.
	settleSteps, outlier = 10, 4
	// A preconditioned optimizer is asked for its norm each time the run has grown by 1/metricDivisor, and at least
	// every maxMetricGap steps.
	metricDivisor = 8
	maxMetricGap  = 12
	// The long mean weighs the first steps equally, so that a short run remembers its gradients at their largest. The power
	// of t in the weights then rises by 1 every longSteps, to longPower.
	longSteps, longPower = 100, 2
)

type moments struct {
	SecondMoment float64 `json:"second_moment"`
	Long         float64 `json:"long"`
	Largest      float64 `json:"largest"`
	Gradients    float64 `json:"gradients"`
	// Metric and Euclidean are recent means of ‖g‖² over the steps that had both, the latest at MomentStep. Their ratio
	// converts the steps between, so that no rare batch is missed.
	Metric     float64 `json:"metric"`
	Euclidean  float64 `json:"euclidean"`
	MomentStep int64   `json:"moment_step"`
}

func (m *moments) add(in *chain.Input, growth float64) {
	if m.Long == 0 && m.SecondMoment > 0 {
		// State of version 1 has only the recent mean.
		m.Long, m.Largest, m.Gradients = m.SecondMoment, m.SecondMoment, float64(in.Step)
	}
	second := m.inMetric(in) * growth
	if second == 0 {
		// Gradients of zero would let the mean, which divides the step, sink to nothing.
		return
	}
	if m.Gradients++; m.Gradients > settleSteps {
		second = min(second, outlier*m.Largest)
	}
	power := min(longPower, (m.Gradients-1)/longSteps)
	m.Largest = max(m.Largest, second)
	m.SecondMoment += (second - m.SecondMoment) / min(momentWindow, (m.Gradients+3)/4)
	m.Long += (second - m.Long) * (power + 1) / (m.Gradients + power)
}

func (m *moments) inMetric(in *chain.Input) float64 {
	euclidean := in.Observation.GradNormSq
	second, isMeasured := in.Observation.SecondMoment().Get()
	switch {
	case !isMeasured && m.Euclidean > 0:
		return min(euclidean/m.Euclidean, chain.MaxMagnitude) * m.Metric
	case second > 0:
		weight := min(1, float64(in.Step-m.MomentStep)/min(momentWindow, float64(in.Step)/metricDivisor+1))
		if m.Euclidean == 0 {
			weight = 1
		}
		m.Metric, m.Euclidean = (1-weight)*m.Metric+weight*second, (1-weight)*m.Euclidean+weight*euclidean
		m.MomentStep = in.Step
	}
	return second
}

func (m *moments) provide(in *chain.Input, growth float64, out *chain.Output) {
	if m.SecondMoment > 0 {
		out.Set(signals.SecondMoment, m.SecondMoment/growth)
		out.Set(signals.LongSecondMoment, m.Long/growth)
	}
	if in.Observation.Optimizer.Preconditioned && in.Step+1-m.MomentStep >= min(maxMetricGap, in.Step/metricDivisor) {
		out.Measure = chain.MeasureMetric
	}
}
