package chain

import (
	"math"
	"slices"
)

// Plan is an update that is decided before its gradient is known, so that a loop on an accelerator need not wait for
// its numbers. Such a loop does this once it has queued the gradient of step k:
//
//  1. If step k−1 has yet to be reported, it reads that step's numbers and calls Chain.Step with Observation.Late. The
//     Decision tells what the plan made of that step, and leaves nothing to do but its Measure and its Stop.
//  2. It queues the measurements of Chain.Measure.
//  3. If Chain.Plan has a plan, it queues the update under that, and goes on to step k+1 with step k unreported.
//     Otherwise it reads the numbers, calls Chain.Step and acts on the Decision, as every other loop does.
//
// A plan may hold for several steps, which a loop can report together after the last of them, or after one that the plan
// has left out, as that ends it. It may report them sooner, as it must before Chain.Save, and no decision changes by that.
// A loop may pass over a plan at any step. One that has its numbers at hand does so on the last, which costs it nothing.
//
// A late step's Decision never has Keep, GoBack or a new batch size. Its Measure is empty until the plan's last step, and
// then has only what can be taken after the gradient: the metric, the distance and the weights. The rest is put off to
// the next step, which has no plan.
type Plan struct {
	// Steps is how many updates the plan has left. They are of BatchSize samples; a loop passes over it for any other batch.
	Steps     int `json:"steps,omitzero"`
	BatchSize int `json:"batch_size,omitzero"`
	// StepSize is the learning rate, or its ceiling if there is an OwnFactor.
	StepSize float64 `json:"step_size"`
	// ShrinkAbove, unless it is 0, is the Euclidean ‖g‖² beyond which StepSize is multiplied by ShrinkAbove/‖g‖².
	ShrinkAbove float64 `json:"shrink_above,omitzero"`
	// OwnFactor, unless it is 0, says that the rate is at most the loop's own times this.
	OwnFactor float64 `json:"own_factor,omitzero"`
	// Average is that of the Decision. An update that is left out may count as one of zero.
	Average Average `json:"average,omitzero"`
	// The update is left out unless the loss is finite and at most MaxLoss, and the Euclidean ‖g‖² at most
	// MaxGradNormSq. Both are finite in float32.
	MaxLoss       float64 `json:"max_loss"`
	MaxGradNormSq float64 `json:"max_grad_norm_sq"`
}

// Rate is the step size for a gradient of this squared norm, in a loop whose own step size is own.
func (p Plan) Rate(gradNormSq, own float64) float64 {
	rate := p.StepSize
	if p.ShrinkAbove > 0 && gradNormSq > p.ShrinkAbove {
		rate *= p.ShrinkAbove / gradNormSq
	}
	if p.OwnFactor > 0 {
		return min(rate, own*p.OwnFactor)
	}
	return rate
}

// Skips reports whether the update must be left out.
func (p Plan) Skips(loss, gradNormSq float64) bool {
	return !(IsFinite(loss) && loss <= p.MaxLoss && gradNormSq <= p.MaxGradNormSq)
}

// Plan returns the plan for the coming step, if that is an ordinary one.
func (c *Chain) Plan() (Plan, bool) { return c.progress.Plan, c.progress.Plan != Plan{} }

// Outlook is what a plugin says of the next step, for its Plan. Without one, a step size or a bound is taken to hold
// for a step more.
type Outlook struct {
	// Wait asks that the next step have no plan.
	Wait bool
	// MaxLoss and MaxGradNormSq are a Screen's promise to let the next step pass up to these values and no further. There
	// is no plan unless every screen gives one or both.
	MaxLoss, MaxGradNormSq Value
	// FollowsOwn, from the StepScheduler, says that its step size is proportional to the loop's own.
	FollowsOwn bool
	// ShrinkAbove says that a step size that is not the loop's own falls as 1/‖g‖² beyond this ‖g‖².
	ShrinkAbove float64
}

const (
	// Plans need leastCalm steps that went as foreseen, which leaves out the start of any run. A step is a surprise if
	// the foreseen size exceeds its own by over that share of it. The outliers that cause this tend to come again, so each
	// further share takes back penalty steps, up to longestPenalty times the run so far.
	leastCalm, surprise, penalty, longestPenalty = 50, 0.1, 500, 4
	// A plan is for at most longestPlan steps, 1/calmDivisor of the calm ones and 1/restDivisor of what is left.
	longestPlan, calmDivisor, restDivisor = 8, 25, 60
	// measuredAfter is what a loop can still measure when the gradient has been taken.
	measuredAfter = MeasureMetric | MeasureDistance | MeasureWeights
)

// putOff is what a late step has asked for, until a step that waits has carried it out.
type putOff struct {
	Measure     Measure `json:"measure,omitzero"`
	Keep        bool    `json:"keep,omitzero"`
	GoBack      bool    `json:"go_back,omitzero"`
	BatchSize   int     `json:"batch_size,omitzero"`
	BatchRule   string  `json:"batch_rule,omitzero"`
	BatchReason string  `json:"batch_reason,omitzero"`
	// StepRule and StepReason are those of GoBack.
	StepRule   string `json:"step_rule,omitzero"`
	StepReason string `json:"step_reason,omitzero"`
}

// draft gathers the next plan while the plugins run.
type draft struct {
	Plan
	wait, followsOwn bool
	// batchSize is the one in force before the step.
	batchSize  int
	gradNormSq float64
}

func newDraft(in *Input) draft {
	return draft{
		Plan:       Plan{BatchSize: in.Observation.BatchSize, StepSize: MaxMagnitude, MaxLoss: math.MaxFloat32, MaxGradNormSq: math.MaxFloat32},
		followsOwn: true, batchSize: in.Decision.BatchSize, gradNormSq: in.Observation.GradNormSq,
	}
}

func (d *draft) add(role Role, stepSize Value, o *Outlook) {
	d.wait = d.wait || o.Wait || role == Screen && !o.MaxLoss.known && !o.MaxGradNormSq.known
	if role == Screen {
		d.MaxLoss = max(-math.MaxFloat32, min(d.MaxLoss, o.MaxLoss.Or(d.MaxLoss)))
		d.MaxGradNormSq = max(0, min(d.MaxGradNormSq, o.MaxGradNormSq.Or(d.MaxGradNormSq)))
	}
	if o.ShrinkAbove > 0 {
		d.ShrinkAbove = min(o.ShrinkAbove, math.MaxFloat32)
	}
	if role == StepScheduler && d.ShrinkAbove > 0 {
		stepSize.number *= max(1, d.gradNormSq/d.ShrinkAbove) // This step's own shrinking must not carry over.
	}
	if stepSize.known && (role != StepScheduler || !o.FollowsOwn) {
		d.StepSize, d.followsOwn = min(d.StepSize, stepSize.number), d.followsOwn && role != StepScheduler
	}
}

// takeUp starts a step's decision from what was put off. It reports whether that has settled the step.
func (c *Chain) takeUp() bool {
	o, d, owed := &c.in.Observation, &c.in.Decision, &c.progress.PutOff
	if owed.GoBack && o.CanGoBack {
		c.goBack(owed.StepRule, owed.StepReason)
		return true
	}
	if !d.Skip {
		d.Measure, d.Keep = owed.Measure, owed.Keep && o.CanGoBack
		c.askForBatch(owed.BatchRule, &Output{BatchSize: owed.BatchSize, Reason: owed.BatchReason})
	}
	return false
}

// lookAhead follows the plugins that decide. It plans the next step, and turns a late step's decision into what the
// loop has done.
func (c *Chain) lookAhead() {
	o, d, p := &c.in.Observation, &c.in.Decision, &c.progress
	if o.Late && !d.Skip && p.Plan.Skips(o.Loss, o.GradNormSq) {
		c.skip("", "the loss or the gradient is beyond the bounds of its plan")
	}
	p.Foreseen = c.foresee()
	next := c.nextPlan()
	if !d.Skip || d.GoBack {
		p.PutOff = putOff{}
	}
	if o.Late {
		c.settleLate()
		if !d.Skip && p.Plan.Steps > 1 {
			next = p.Plan
			next.Steps--
			p.PutOff.Measure, d.Measure = p.PutOff.Measure|d.Measure, 0
		}
	}
	p.Plan = next
}

// foresee returns the step's own view of the next, and counts the steps that went as foreseen.
func (c *Chain) foresee() Plan {
	o, d, p, next := &c.in.Observation, &c.in.Decision, &c.progress, c.draft.Plan
	if d.Skip || d.StepSize == 0 {
		return Plan{}
	}
	excess := p.Foreseen.Rate(o.GradNormSq, o.OwnStepSize.number)/d.StepSize - 1 - surprise
	// Neither a probe nor a batch of another size is ever planned.
	if p.Calm++; excess > 0 && o.BatchSize == p.Foreseen.BatchSize && !c.in.Requested.Has(MeasureProbe) {
		p.Calm = min(p.Calm, -int64(min(penalty*excess, longestPenalty*float64(c.in.Step))))
	}
	if next.Average = d.Average; c.draft.followsOwn {
		if next.OwnFactor = d.WantedStepSize / o.OwnStepSize.number; !usable(next.OwnFactor) || next.OwnFactor == 0 {
			return Plan{}
		}
		if !d.Limited() {
			next.ShrinkAbove = 0
		}
	}
	return next
}

func (c *Chain) nextPlan() Plan {
	o, d, next := &c.in.Observation, &c.in.Decision, c.progress.Foreseen
	isOrdinary := !d.Stop && d.Measure&^measuredAfter == 0 && (!d.Keep || !o.Late) &&
		d.BatchSize == c.draft.batchSize && o.BatchSize == c.progress.Last.Size
	if !isOrdinary || c.draft.wait || c.progress.Calm < leastCalm || o.Optimizer.TrialStep > 0 || next == (Plan{}) {
		return Plan{}
	}
	next.Steps = c.planLength()
	return next
}

func (c *Chain) planLength() int {
	if slices.ContainsFunc(c.links[:c.deciders], func(l *link) bool { return !l.spec.Patient }) {
		return 1
	}
	o, steps := &c.in.Observation, min(longestPlan, float64(c.progress.Calm)/calmDivisor)
	if o.Budget > 0 {
		steps = min(steps, float64(o.Budget-c.in.Samples)/float64(o.BatchSize)/restDivisor)
	}
	return max(1, int(steps))
}

func (c *Chain) settleLate() {
	o, d, p := &c.in.Observation, &c.in.Decision, &c.progress
	if d.Skip && !d.GoBack {
		return // What was owed still is.
	}
	p.PutOff = putOff{Measure: (d.Measure &^ measuredAfter).withImplied(), Keep: d.Keep, GoBack: d.GoBack}
	if d.GoBack {
		p.PutOff.StepRule, p.PutOff.StepReason = d.StepRule, d.StepReason
		d.Skip = o.NonFinite || p.Plan.Skips(o.Loss, o.GradNormSq)
	} else if d.BatchSize != c.draft.batchSize {
		p.PutOff.BatchSize, p.PutOff.BatchRule, p.PutOff.BatchReason = d.BatchSize, d.BatchRule, d.BatchReason
		d.BatchSize, d.BatchRule, d.BatchReason = c.draft.batchSize, p.Batch.Rule, ""
	}
	if d.Measure, d.Keep, d.GoBack = d.Measure&measuredAfter, false, false; d.Skip {
		return
	}
	if !d.Limited() {
		d.WantedStepSize = o.OwnStepSize.number * p.Plan.OwnFactor
	}
	d.StepSize, d.Average = p.Plan.Rate(o.GradNormSq, o.OwnStepSize.number), p.Plan.Average
	d.WantedStepSize = max(d.WantedStepSize, d.StepSize)
}
