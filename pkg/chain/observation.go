package chain

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Observation is what a loop reports after it has computed a batch's gradient g at the weights x, and before it
// updates them. Loss, BatchSize and GradNormSq are required.
//
// An optimizer such as Adam divides by a diagonal P, taken after g has entered it. Where a field says "in the
// metric", gradients are measured as gᵀP⁻¹g and distances as dᵀPd. For other optimizers P is 1.
type Observation struct {
	// Loss is the batch's mean loss.
	Loss float64 `json:"loss"`
	// BatchSize counts the samples behind g, over all micro-batches and workers.
	BatchSize int `json:"batch_size"`
	// GradNormSq is the Euclidean ‖g‖² of the batch's mean gradient.
	GradNormSq float64 `json:"grad_norm_sq"`
	// NonFinite marks a step that overflowed. A measurement that is NaN or beyond MaxMagnitude has the same effect.
	NonFinite bool `json:"non_finite,omitzero"`

	// MetricGradNormSq is ‖g‖² in the metric, for preconditioned optimizers only. It answers MeasureMetric.
	MetricGradNormSq Value `json:"metric_grad_norm_sq,omitzero"`

	// Parts counts the samples, micro-batches or workers whose gradients were averaged into g.
	Parts int `json:"parts,omitzero"`
	// PartNormSq is the mean of the parts' squared norms in the metric, each weighted by its share of the samples.
	// It answers MeasureNoise.
	PartNormSq Value `json:"part_norm_sq,omitzero"`
	// GradVariance is an unbiased estimate of E‖g − ∇f‖² in the metric. It stands in for Parts and PartNormSq where
	// they do not apply, as under independent sampling.
	GradVariance Value `json:"grad_variance,omitzero"`
	// Population is the size of the data set if batches are drawn from it without replacement, else 0.
	Population int `json:"population,omitzero"`
	// SampleGrads holds the gradient of each sample's own loss. It answers MeasureSampleGrads and is never logged.
	SampleGrads [][]float64 `json:"-"`

	// DistanceSq is ‖x − x₀‖² in the metric, where x₀ are the weights of the first step. It answers MeasureDistance.
	DistanceSq Value `json:"distance_sq,omitzero"`
	// WeightNormSq is ‖x‖² in the metric. It answers MeasureWeights.
	WeightNormSq Value `json:"weight_norm_sq,omitzero"`
	// Probe answers MeasureProbe.
	Probe Probe `json:"probe,omitzero"`
	// KeptLoss is this batch's loss at the weights that the loop kept at the latest Decision.Keep. It answers
	// MeasureKeptLoss, also on a step that is not finite.
	KeptLoss Value `json:"kept_loss,omitzero"`

	// Optimizer describes the update that the step size will enter.
	Optimizer Optimizer `json:"optimizer,omitzero"`
	// OwnStepSize is the step that the loop would take by itself, after its own schedule.
	OwnStepSize Value `json:"own_step_size,omitzero"`
	// Budget is the length of the whole run in samples, or 0 while that is unknown.
	Budget int64 `json:"budget,omitzero"`
	// FixedBatch says that the loop cannot change its batch size.
	FixedBatch bool `json:"fixed_batch,omitzero"`
	// CanGoBack says that the loop carries out Decision.Keep and Decision.GoBack.
	CanGoBack bool `json:"can_go_back,omitzero"`
	// RefusedBatch is a batch size that the loop was asked for and could not fit.
	RefusedBatch int `json:"refused_batch,omitzero"`

	Raw Raw `json:"raw,omitzero"`
}

// Probe compares the gradients of this step's batch b′ before and after the previous update d, which was made at
// the weights x from the batch b. The zero Probe means that none was taken.
type Probe struct {
	// Curvature is ⟨g(x+d; b′) − g(x; b′), d⟩.
	Curvature float64 `json:"curvature"`
	// StepNormSq is ‖d‖² in the metric.
	StepNormSq float64 `json:"step_norm_sq"`
	// Cross is ⟨g(x; b), g(x; b′)⟩ in the metric.
	Cross Value `json:"cross,omitzero"`
	// DifferenceSq is ‖g(x; b) − g(x; b′)‖² in the metric.
	DifferenceSq Value `json:"difference_sq,omitzero"`
}

// SecondMoment is this batch's ‖g‖² in the metric, if that was measured.
func (o *Observation) SecondMoment() Value {
	if o.Optimizer.Preconditioned {
		return o.MetricGradNormSq
	}
	return Known(o.GradNormSq)
}

func (o *Observation) isFinite() bool {
	for _, x := range [...]float64{
		o.Loss, o.GradNormSq, o.MetricGradNormSq.number, o.PartNormSq.number, o.GradVariance.number,
		o.DistanceSq.number, o.WeightNormSq.number, o.Optimizer.SteadyGain, o.Optimizer.AlternatingGain,
	} {
		if !usable(x) {
			return false
		}
	}
	isUnusable := func(x float64) bool { return !usable(x) }
	return !o.NonFinite && !slices.ContainsFunc(o.Raw.Weights, isUnusable) && !slices.ContainsFunc(o.Raw.Grad, isUnusable)
}

// sanitize leaves only what can be written as JSON, and gives the same decision when it is replayed. Where two losses
// are to be compared, one that is not finite becomes the largest there is.
func (o *Observation) sanitize() {
	bounded := func(loss float64) float64 {
		if usable(loss) {
			return loss
		}
		return MaxMagnitude
	}
	o.KeptLoss.number = bounded(o.KeptLoss.number)
	if !o.Probe.isFinite() {
		o.Probe = Probe{}
	}
	if o.isFinite() {
		return
	}
	loss := bounded(o.Loss)
	*o = Observation{NonFinite: true, BatchSize: o.BatchSize, KeptLoss: o.KeptLoss, CanGoBack: o.CanGoBack}
	if o.KeptLoss.known {
		o.Loss = loss
	}
}

func (p Probe) isFinite() bool {
	return usable(p.Curvature) && usable(p.StepNormSq) && usable(p.Cross.number) && usable(p.DifferenceSq.number)
}

// MaxBatchSize bounds every batch size that the chain accepts or asks for.
const MaxBatchSize = 1 << 30

// Validate refuses what no loop could have measured. Non-finite measurements pass: they skip the step.
func (o *Observation) Validate() error {
	switch {
	case o.BatchSize < 1 || o.BatchSize > MaxBatchSize:
		return fmt.Errorf("batch_size is %d; it must be between 1 and %d", o.BatchSize, MaxBatchSize)
	case o.GradNormSq < 0, o.MetricGradNormSq.number < 0, o.PartNormSq.number < 0, o.DistanceSq.number < 0,
		o.WeightNormSq.number < 0, o.Probe.StepNormSq < 0, o.Probe.DifferenceSq.number < 0:
		return errors.New("a squared norm is negative")
	case o.PartNormSq.known && (o.Parts < 1 || o.Parts > o.BatchSize):
		return fmt.Errorf("parts is %d; it must be between 1 and the batch size, %d", o.Parts, o.BatchSize)
	case o.Population < 0, o.Budget < 0, o.RefusedBatch < 0:
		return errors.New("population, budget and refused_batch cannot be negative")
	case !IsFinite(o.OwnStepSize.number) || o.OwnStepSize.number < 0:
		return fmt.Errorf("own_step_size is %g; it must be finite and not negative", o.OwnStepSize.number)
	}
	return cmp.Or(o.Optimizer.validate(), o.validateRaw())
}
