package chain

import (
	"cmp"
	"fmt"
	"slices"
)

// Observation is what a loop reports after it has computed a batch's gradient g at the weights x, and before it
// updates them. Loss, BatchSize and GradNormSq are required.
//
// An optimizer such as Adam divides by a diagonal P, taken after g has entered it. Where a field says "in the
// metric", gradients are measured as gᵀP⁻¹g and distances as dᵀPd. For other optimizers P is 1.
//
// A field here is all that a new measurement needs: the pipe, the log and, after `go generate ./pkg/remote/protocol`,
// the plugin protocol carry it under its JSON name. A number that is not usable skips the step, unless it is part of
// the check:"probe", which is dropped, or has a rule of its check:"own". A count or a check:"square" cannot be negative.
type Observation struct {
	// Loss is the batch's mean loss.
	Loss float64 `json:"loss"`
	// BatchSize counts the samples behind g, over all micro-batches and workers.
	BatchSize int `json:"batch_size"`
	// GradNormSq is the Euclidean ‖g‖² of the batch's mean gradient.
	GradNormSq float64 `json:"grad_norm_sq" check:"square"`
	// NonFinite marks a step that overflowed. A measurement that is NaN or beyond MaxMagnitude has the same effect.
	NonFinite bool `json:"non_finite,omitzero"`

	// MetricGradNormSq is ‖g‖² in the metric, for preconditioned optimizers only. It answers MeasureMetric.
	MetricGradNormSq Value `json:"metric_grad_norm_sq,omitzero" check:"square"`

	// Parts counts the samples, micro-batches or workers whose gradients were averaged into g.
	Parts int `json:"parts,omitzero"`
	// PartNormSq is the mean of the parts' squared norms in the metric, each weighted by its share of the samples.
	// It answers MeasureNoise.
	PartNormSq Value `json:"part_norm_sq,omitzero" check:"square"`
	// GradVariance is an unbiased estimate of E‖g − ∇f‖² in the metric. It stands in for Parts and PartNormSq where
	// they do not apply, as under independent sampling.
	GradVariance Value `json:"grad_variance,omitzero"`
	// Population is the size of the data set if batches are drawn from it without replacement, else 0.
	Population int `json:"population,omitzero"`
	// SampleGrads holds the gradient of each sample's own loss. It answers MeasureSampleGrads and is never logged.
	SampleGrads [][]float64 `json:"-"`

	// DistanceSq is ‖x − x₀‖² in the metric, where x₀ are the weights of the first step. It answers MeasureDistance.
	DistanceSq Value `json:"distance_sq,omitzero" check:"square"`
	// WeightNormSq is ‖x‖² in the metric. It answers MeasureWeights.
	WeightNormSq Value `json:"weight_norm_sq,omitzero" check:"square"`
	// Probe answers MeasureProbe.
	Probe Probe `json:"probe,omitzero" check:"probe"`
	// KeptLoss is this batch's loss at the weights that the loop kept at the latest Decision.Keep. It answers
	// MeasureKeptLoss, also on a step that is not finite.
	KeptLoss Value `json:"kept_loss,omitzero" check:"own"`

	// Optimizer describes the update that the step size will enter.
	Optimizer Optimizer `json:"optimizer,omitzero"`
	// OwnStepSize is the step that the loop would take by itself, after its own schedule.
	OwnStepSize Value `json:"own_step_size,omitzero" check:"own"`
	// Budget is the length of the whole run in samples, or 0 while that is unknown.
	Budget int64 `json:"budget,omitzero"`
	// FixedBatch says that the loop cannot change its batch size.
	FixedBatch bool `json:"fixed_batch,omitzero"`
	// CanGoBack says that the loop carries out Decision.Keep and Decision.GoBack.
	CanGoBack bool `json:"can_go_back,omitzero"`
	// CanAverage says that the loop carries out Decision.Average.
	CanAverage bool `json:"can_average,omitzero"`
	// RefusedBatch is a batch size that the loop was asked for and could not fit.
	RefusedBatch int `json:"refused_batch,omitzero"`
	// Late says that the loop has carried out this step's Plan already. The weights are still measured as they were before.
	Late bool `json:"late,omitzero"`

	Raw Raw `json:"raw,omitzero" check:"own"`
}

// Probe compares the gradients of this step's batch b′ before and after the previous update d, which was made at
// the weights x from the batch b. The zero Probe means that none was taken.
type Probe struct {
	// Curvature is ⟨g(x+d; b′) − g(x; b′), d⟩.
	Curvature float64 `json:"curvature"`
	// StepNormSq is ‖d‖² in the metric.
	StepNormSq float64 `json:"step_norm_sq" check:"square"`
	// Cross is ⟨g(x; b), g(x; b′)⟩ in the metric.
	Cross Value `json:"cross,omitzero"`
	// DifferenceSq is ‖g(x; b) − g(x; b′)‖² in the metric.
	DifferenceSq Value `json:"difference_sq,omitzero" check:"square"`
}

// SecondMoment is this batch's ‖g‖² in the metric, if that was measured.
func (o *Observation) SecondMoment() Value {
	if o.Optimizer.Preconditioned {
		return o.MetricGradNormSq
	}
	return Known(o.GradNormSq)
}

func (o *Observation) isFinite() bool {
	isUnusable := func(x float64) bool { return !usable(x) }
	return !o.NonFinite && o.allUsable(skipsStep) &&
		!slices.ContainsFunc(o.Raw.Weights, isUnusable) && !slices.ContainsFunc(o.Raw.Grad, isUnusable)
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
	if !o.allUsable(dropsProbe) {
		o.Probe = Probe{}
	}
	if o.isFinite() {
		return
	}
	loss := bounded(o.Loss)
	*o = Observation{NonFinite: true, BatchSize: o.BatchSize, KeptLoss: o.KeptLoss, CanGoBack: o.CanGoBack, Late: o.Late}
	if o.KeptLoss.known {
		o.Loss = loss
	}
}

// MaxBatchSize bounds every batch size that the chain accepts or asks for.
const MaxBatchSize = 1 << 30

// Validate refuses what no loop could have measured. Non-finite measurements pass: they skip the step.
func (o *Observation) Validate() error {
	switch {
	case o.BatchSize < 1 || o.BatchSize > MaxBatchSize:
		return fmt.Errorf("batch_size is %d; it must be between 1 and %d", o.BatchSize, MaxBatchSize)
	case o.PartNormSq.known && (o.Parts < 1 || o.Parts > o.BatchSize):
		return fmt.Errorf("parts is %d; it must be between 1 and the batch size, %d", o.Parts, o.BatchSize)
	case !IsFinite(o.OwnStepSize.number) || o.OwnStepSize.number < 0:
		return fmt.Errorf("own_step_size is %g; it must be finite and not negative", o.OwnStepSize.number)
	}
	for i := range unsigned {
		if x := unsigned[i].of(o); x < 0 {
			return fmt.Errorf("%s is %g; it cannot be negative", unsigned[i].name, x)
		}
	}
	return cmp.Or(o.Optimizer.validate(), o.validateRaw())
}
