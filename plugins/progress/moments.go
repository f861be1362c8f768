package progress

import (
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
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
	metricDivisor = 6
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
	es.MetricNorm
}

func (m *moments) add(in *chain.Input, growth float64) {
	if m.Long == 0 && m.SecondMoment > 0 {
		// State of version 1 has only the recent mean.
		m.Long, m.Largest, m.Gradients = m.SecondMoment, m.SecondMoment, float64(in.Step)
	}
	second := m.Of(in) * growth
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

func (m *moments) provide(in *chain.Input, growth float64, out *chain.Output) {
	if m.SecondMoment > 0 {
		out.Set(signals.SecondMoment, m.SecondMoment/growth)
		out.Set(signals.LongSecondMoment, m.Long/growth)
	}
	if in.Observation.Optimizer.Preconditioned && in.Step+1-m.MomentStep >= min(maxMetricGap, in.Step/metricDivisor) {
		out.Measure = chain.MeasureMetric
	}
}
