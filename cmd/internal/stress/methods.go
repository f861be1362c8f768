package stress

import (
	"errors"
	"math"

	"github.com/estune/estune/adapters/loop"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/schedule"
)

// rates gives a run's own rate at each step.
type rates func(step int) float64

func constant(rate float64) rates { return func(int) float64 { return rate } }

// swept warms up over 5% of the run, and then falls linearly.
func swept(t *Task, peak float64) rates {
	steps := float64(t.Steps)
	return func(k int) float64 { return peak * min(float64(k+1)/(0.05*steps), (steps-float64(k))/(0.95*steps), 1) }
}

// Each way of training returns the final figure.

func (j *job) train(update func(step int)) float64 {
	for k := range j.task.Steps {
		if !chain.IsFinite(j.draw(k, j.task.Batch)) {
			return math.Inf(1)
		}
		update(k)
	}
	return j.figure()
}

func (j *job) trainPlain(own rates) float64 {
	o := newOptimizer(j.task.Optimizer, j.net)
	return j.train(func(k int) { o.step(j.weights, j.grad, own(k)) })
}

// trainProdigy anneals by a cosine, as its authors advise.
func (j *job) trainProdigy() float64 {
	p := newProdigy(j.weights)
	return j.train(func(k int) { p.step(j.weights, j.grad, schedule.Cosine.Factor(float64(k), float64(j.task.Steps), 0)) })
}

// trainTuned reports only the batch's gradient, as most loops do.
func (j *job) trainTuned(m Method, options recipe.Options, own rates) (figure float64, err error) {
	t, o := j.task, newOptimizer(j.task.Optimizer, j.net)
	settings := loop.Options[float32]{Chain: options, Optimizer: o.form(), Averages: true}
	if !m.UnknownLength {
		settings.Budget = int64(t.Steps * t.Batch)
	}
	if m.Growth && t.Order != whole {
		settings.BatchSize = t.Batch
	}
	if m.Measured {
		settings.Optimizer = chain.Optimizer{Measured: true}
	} else if t.Optimizer == adam {
		settings.Metric = o.metric
	}
	tuner, err := loop.New(settings)
	if err != nil {
		return 0, err
	}
	tuner.Chain().Warnings = nil
	defer func() { err = errors.Join(err, tuner.Chain().Err(), tuner.Close()) }()
	report := loop.Report[float32]{
		Weights: j.weights, Grad: j.grad, State: [][]float32{o.first, o.second, o.steps}, Late: m.Ahead,
		GradientAt: func(grad, weights []float32) error { j.evaluate(grad, weights); return nil },
		LossAt:     func(weights []float32) (float64, error) { return j.evaluate(nil, weights), nil },
	}
	for k := 0; k < t.Steps && !tuner.Done(); k += report.BatchSize / t.Batch {
		report.BatchSize = max(t.Batch, tuner.BatchSize())
		report.Loss, report.OwnStepSize = j.draw(k, report.BatchSize), chain.Known(own(k))
		grad, decision, err := tuner.Step(report)
		if err != nil {
			return 0, err
		}
		if !decision.Skip {
			if o.beta = beta1; decision.Average.IsSet() {
				o.beta = 0
			}
			o.step(j.weights, grad, decision.StepSize)
			if err := tuner.Average(j.weights); err != nil {
				return 0, err
			}
		}
	}
	return j.figure(), nil
}
