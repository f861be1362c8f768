// Package loop puts estune into any training loop written in Go, with no framework.
//
// For each batch the loop adds its gradients to a Tuner in whatever form it has them, calls Step, and updates its
// weights by the mean gradient and the step size that it gets back. The weights are one flat slice.
package loop

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/reduce"
	"github.com/estune/estune/pkg/sampler"
)

// Options describes the loop to its Tuner. The zero value suits plain SGD for a run of unknown length.
type Options[T reduce.Float] struct {
	// Chain chooses the plugins, the mode and the logger.
	Chain recipe.Options
	// BatchSize is the size of the first batch, for Tuner.BatchSize to start from. If it is 0, the loop is taken to
	// choose its batches itself, and the batch is not grown.
	BatchSize int
	// Budget is the length of the run in samples, or 0 if that is unknown.
	Budget int64
	// Population is the size of the data set if batches are drawn without replacement, as in shuffled epochs.
	Population int
	// Optimizer describes SGD's or Adam's momentum. For any other optimizer, set only its Measured.
	Optimizer chain.Optimizer
	// Averages turns on averaging, for SGD or Adam. Whenever a decision has an Average, the loop must update with no
	// momentum (β₁ = 0), and then call Tuner.Average.
	Averages bool
	// Metric is for optimizers that divide by a diagonal, as Adam does by √v̂ + ε. It writes to p what that diagonal
	// will be once grad has entered it. It must leave the optimizer as it is, since the step may yet be skipped.
	Metric func(p, grad []T)
}

// Report is what the loop knows of a batch besides the gradients that it has added.
type Report[T reduce.Float] struct {
	// Loss is the batch's mean loss.
	Loss float64
	// Weights are those at which the gradients were taken. The Tuner changes them only if LossAt or Options.Averages is set.
	Weights []T
	// GradientAt writes to grad, which starts as zeros, this batch's mean gradient at other weights. It is called on a
	// few steps, to probe the curvature. It must change neither its weights, the model's statistics nor the random state.
	GradientAt func(grad, weights []T) error
	// LossAt returns this batch's loss at other weights, under the same rules. It turns on recovery: the Tuner then
	// keeps a copy of Weights and of State, and writes it back into them if the run collapses.
	LossAt func(weights []T) (float64, error)
	// State is all else that goes back with the weights: the optimizer's moments and any running statistics.
	State [][]T
	// OwnStepSize is the loop's own learning rate for this step. The guard and monitor modes need it.
	OwnStepSize chain.Value
	// LossScale is the factor by which mixed precision has multiplied the gradients, but not Loss. 0 means 1.
	LossScale float64
	// Late has the step follow its chain.Plan, if it has one, as it would in a loop that runs ahead on an accelerator.
	Late bool

	// Samples holds the gradient of each sample's own loss, for a loop that has them all at once. This is faster than
	// adding them first. SampleWeights, if set, multiply them.
	Samples       [][]T
	SampleWeights []T
	// Draw is the batch, if a sampler drew it. It gives the batch's size, the weights of Samples and the right estimate
	// of the noise. It may be empty.
	Draw *sampler.Batch

	// Grad is the mean gradient of BatchSize samples, for a loop that adds no gradients, or only their norms.
	Grad      []T
	BatchSize int
}

// Tuner chooses a loop's step size and batch size. It keeps up to five vectors of the weights' size, one or two
// more in float64 for gradients that are added one by one, and the copy for recovery.
// It is not safe for concurrent use.
type Tuner[T reduce.Float] struct {
	options Options[T]
	chain   *chain.Chain
	kept    kept[T]

	batch reduce.Batch[T]
	// addErr is the first fault among the batch's additions, which Step reports.
	addErr error
	// row and weight let a single gradient be passed as a list without allocating.
	row    [1][]T
	weight [1]T
	// drawWeights and drawDiscounts hold what a sampler's batch means for its members.
	drawWeights   []T
	drawDiscounts []float64

	mean, metric, probeGrad []T
	// places are where sample is taken, for an optimizer that is measured.
	places []int64
	sample chain.Raw
}

// kept is what a Tuner saves besides its chain and its batch.
type kept[T reduce.Float] struct {
	// Width is the number of weights, once a step has shown it.
	Width  int
	Origin []T
	// Before and OldGrad are the weights and the gradient of the last update, if CanProbe.
	Before, OldGrad []T
	CanProbe        bool
	// Good holds the weights and then each part of Report.State, as they were at the latest Decision.Keep.
	Good [][]T

	// Lead is that of chain.Average, and Fade that of an update that has yet to enter it.
	Lead []T
	Fade float64

	Stopped bool

	// Norms and SampleGrads belong to the unfinished batch.
	Norms       normTotals
	SampleGrads sampleStore
}

// New returns a Tuner. Close it when the run ends.
func New[T reduce.Float](o Options[T]) (*Tuner[T], error) {
	switch {
	case o.BatchSize < 0 || o.Budget < 0 || o.Population < 0:
		return nil, errors.New("BatchSize, Budget and Population cannot be negative")
	case o.Optimizer.Measured && (o.Metric != nil || o.Optimizer != chain.Optimizer{Measured: true}):
		return nil, errors.New("an optimizer that is Measured takes no other description, and no Options.Metric")
	case o.Optimizer.Preconditioned && o.Metric == nil:
		return nil, errors.New("a preconditioned optimizer needs Options.Metric")
	}
	o.Optimizer.Preconditioned = o.Metric != nil
	c, err := recipe.New(o.Chain)
	if err != nil {
		return nil, err
	}
	t := &Tuner[T]{options: o, chain: c}
	t.startBatch()
	return t, nil
}

// Chain gives access to the signals, the counts and the failures of plugins.
func (t *Tuner[T]) Chain() *chain.Chain { return t.chain }

// Close closes the plugins.
func (t *Tuner[T]) Close() error { return t.chain.Close() }

// BatchSize is the size that the coming batch should have.
func (t *Tuner[T]) BatchSize() int {
	return cmp.Or(t.chain.AskedBatch(), t.options.BatchSize, t.chain.BatchSize())
}

// Done reports whether the budget is spent or a plugin has asked to stop.
func (t *Tuner[T]) Done() bool {
	return t.kept.Stopped || (t.options.Budget > 0 && t.chain.Samples() >= t.options.Budget)
}

// RefuseBatch says that the loop cannot fit a batch of BatchSize. What it has added of that batch is dropped, BatchSize
// goes back to the last size that fitted, and the refused size is not asked for again. It returns an error if there is
// no smaller size to go back to.
func (t *Tuner[T]) RefuseBatch() error {
	t.startBatch()
	return t.chain.RefuseBatch()
}

// Step ends a batch. It returns the mean gradient, valid until the next Step, and the decision. Unless that says Skip,
// the loop then updates its weights with the decision's StepSize. After an error the batch is dropped, and all else is
// as it was.
func (t *Tuner[T]) Step(r Report[T]) ([]T, chain.Decision, error) {
	defer t.startBatch()
	o := chain.Observation{
		Loss: r.Loss, OwnStepSize: r.OwnStepSize, Optimizer: t.options.Optimizer, Budget: t.options.Budget,
		Population: t.options.Population, FixedBatch: t.options.BatchSize == 0, CanGoBack: r.LossAt != nil, Late: r.Late,
		CanAverage: t.options.Averages,
	}
	if err := t.check(&r); err != nil {
		return nil, chain.Decision{}, err
	}
	grad, err := t.measure(&r, &o)
	if err != nil {
		return nil, chain.Decision{}, err
	}
	if o.KeptLoss, err = t.keptLoss(&r); err != nil {
		return nil, chain.Decision{}, err
	}
	d, err := t.chain.Step(&o)
	if err != nil {
		return nil, chain.Decision{}, err
	}
	t.kept.Stopped = t.kept.Stopped || d.Stop
	t.keepOrGoBack(&r, &d)
	if !d.Skip {
		t.keep(r.Weights, grad, &d)
	}
	t.beginAverage(r.Weights, &d)
	d.BatchSize = t.BatchSize()
	return grad, d, nil
}

func (t *Tuner[T]) check(r *Report[T]) error {
	mode := t.options.Chain.Mode
	switch hasParts := t.batch.Samples() > 0 || len(r.Samples) > 0 || (r.Draw != nil && r.Grad == nil); {
	case t.addErr != nil:
		return t.addErr
	case t.kept.Fade != 0:
		return errNotAveraged
	case len(r.Weights) == 0:
		return errors.New("the report has no Weights")
	case t.kept.Width != 0 && len(r.Weights) != t.kept.Width:
		return fmt.Errorf("there are %d weights, and there were %d at the first step", len(r.Weights), t.kept.Width)
	case hasParts && (r.Grad != nil || t.kept.Norms.Parts > 0):
		return errors.New("give either the gradients of the batch's parts, or Report.Grad and perhaps their norms")
	case !hasParts && r.Grad == nil:
		return errors.New("the batch has no gradient: add some, or set Report.Samples or Report.Grad")
	case !hasParts && len(r.Grad) != len(r.Weights):
		return fmt.Errorf("the gradient has %d values for %d weights", len(r.Grad), len(r.Weights))
	case r.LossAt != nil && !t.fitsCopy(r):
		return errors.New("Report.State has other parts or lengths than it had at the first step")
	case r.Draw != nil && r.SampleWeights != nil:
		return errors.New("give either Report.Draw, which has weights of its own, or Report.SampleWeights")
	case r.Draw != nil && hasParts && t.batch.Samples()+len(r.Samples) != len(r.Draw.Indices):
		return fmt.Errorf("%d gradients were given for the %d members of the draw", t.batch.Samples()+len(r.Samples), len(r.Draw.Indices))
	case !(r.LossScale >= 0):
		return fmt.Errorf("the loss scale is %g; it must be positive", r.LossScale)
	case (mode == recipe.Guard || mode == recipe.Monitor) && !r.OwnStepSize.IsKnown():
		return fmt.Errorf("the %s mode needs Report.OwnStepSize", mode)
	}
	return nil
}

// keep holds on to what later steps need of one that is about to be made.
func (t *Tuner[T]) keep(weights, grad []T, d *chain.Decision) {
	k := &t.kept
	if k.Width == 0 {
		k.Width, k.Origin = len(weights), append([]T(nil), weights...)
	}
	if k.CanProbe = d.Measure.Has(chain.MeasureProbe); k.CanProbe {
		k.Before, k.OldGrad = append(k.Before[:0], weights...), append(k.OldGrad[:0], grad...)
	}
}
