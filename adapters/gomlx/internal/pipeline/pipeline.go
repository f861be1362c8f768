// Package pipeline takes each batch one way through the adapter's parts, none of which calls back:
//
//	pass        gomlx's trainer computes the gradient
//	accumulate  the passes of one update are gathered
//	measure     they are reduced to an observation
//	chain       decides
//	history     earlier weights are kept, or put back
//	update      the program's optimizer runs at the decided rate
//
// A planned step is shorter: its pass makes the update, and the chain hears of it afterwards.
package pipeline

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/support/exceptions"

	"github.com/estune/estune/adapters/gomlx/internal/accumulate"
	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/history"
	"github.com/estune/estune/adapters/gomlx/internal/measure"
	"github.com/estune/estune/adapters/gomlx/internal/pass"
	"github.com/estune/estune/adapters/gomlx/internal/private"
	"github.com/estune/estune/adapters/gomlx/internal/update"
	"github.com/estune/estune/adapters/gomlx/internal/weights"
	"github.com/estune/estune/pkg/chain"
)

// Config is all that a Pipeline is made of.
type Config struct {
	Backend   compute.Backend
	Store     *model.Store
	Program   pass.Program
	Optimizer optimizer.Interface
	// Form is what is known of the optimizer, unless it is one of gomlx's.
	Form  update.Form
	Chain *chain.Chain
	Sizes Sizes
}

// Pipeline takes a batch from Begin, through the Trainer's step, to End.
type Pipeline struct {
	Trainer *train.Trainer
	Chain   *chain.Chain
	Pace    Pace
	// Decision is the latest, and Decided says that the latest batch led to it.
	Decision chain.Decision
	Decided  bool
	// PlansFrom is the length, in batches, from which a run follows the chain's plans.
	PlansFrom int64
	// Err ends all training: the Pipeline was built wrongly, or a step failed halfway.
	Err error

	device      *device.Device
	index       *weights.Index
	runner      *pass.Runner
	accumulator *accumulate.Accumulator
	history     history.History
	optimizer   *update.Optimizer
	// earlier waits for the pass of its batch.
	earlier accumulate.Comparison
	// unclaimed is the format of a restored state that has yet to find its tensors, or 0.
	unclaimed int
}

// New always returns a Pipeline with a Trainer. Err says whether it can train.
func New(c Config) *Pipeline {
	on := device.New(c.Backend, c.Store)
	p := &Pipeline{Chain: c.Chain, Pace: Pace{Sizes: c.Sizes}, device: on, index: weights.NewIndex(on), history: history.History{Device: on}}
	p.Err = p.try(func() {
		p.PlansFrom = plansFrom(c.Backend)
		if device.IsGo(c.Backend) {
			private.KeepArena(c.Backend)
		}
		p.optimizer = update.New(on, c.Optimizer, c.Form)
		p.optimizer.IsWatched = c.Chain != nil && !slices.ContainsFunc(c.Chain.Specs(), func(s chain.Spec) bool { return s.Role == chain.StepScheduler })
		p.accumulator = accumulate.New(on, p.optimizer.Form)
	})
	p.runner = pass.NewRunner(on, p.index, p.optimizer, c.Program)
	p.Trainer = p.runner.Trainer
	return p
}

// try turns a panic into an error. What was being done is half done, so no step may follow.
func (p *Pipeline) try(do func()) error {
	if err := exceptions.TryCatch[error](do); err != nil {
		p.Err = fmt.Errorf("estune: %w", err)
	}
	return p.Err
}

// Ready takes in what the program has done since the last step: loaded a checkpoint, or reset the graphs.
func (p *Pipeline) Ready() error {
	switch {
	case p.Err != nil:
		return p.Err
	case p.Trainer.NumAccumulatingSteps() != 0:
		return pass.ErrForeignAccumulation
	case p.Trainer.Store() != p.device.Store:
		return errors.New("estune: the trainer's store cannot be changed; build a new Trainer")
	}
	return p.try(func() {
		if p.adoptCheckpoint(); p.runner.WasReset() {
			// The model or the optimizer's parameters may have changed.
			p.history.DropPrevious()
			p.optimizer.Reset()
			p.device.Reset()
		}
	})
}

// Begin takes what must be measured before the Trainer frees the batch, and returns the batch to give it. An empty batch
// goes straight to End.
func (p *Pipeline) Begin(batch train.Batch) (_ train.Batch, empty bool, err error) {
	if err := p.Ready(); err != nil {
		return batch, false, err
	}
	asked := p.Chain.Measure()
	if p.accumulator.Pending.Parts > 0 || p.partsWanted() > 1 {
		// The batches of a larger update are themselves a sample of the noise, and cost less.
		asked &^= chain.MeasureNoise
	}
	if batch, empty, err = p.runner.Begin(batch, asked); err != nil {
		return batch, false, err
	}
	if plan, ok := p.plan(); ok && !empty {
		batch = p.runner.Plan(plan, p.history.Origin.Set)
	}
	p.Decided = false
	return batch, empty, p.try(func() {
		p.optimizer.HideRate()
		p.earlier = p.compare(asked)
	})
}

// compare runs the batch at earlier weights.
func (p *Pipeline) compare(asked chain.Measure) (c accumulate.Comparison) {
	if pending := &p.accumulator.Pending; p.history.Previous.Set != nil && (pending.Parts == 0 || pending.Probing) {
		p.history.AtPrevious(func() {
			result := p.runner.Repeat()
			if device.Free(result.Squares...); result.Set == p.history.Previous.Set {
				c.Probed = result.Gradients
			} else {
				device.Free(result.Gradients...)
			}
		})
		if c.Probed != nil {
			c.Probed = p.history.Previous.ReduceProbed(c.Probed)
		}
	}
	if asked.Has(chain.MeasureKeptLoss) && p.history.Kept != nil {
		p.history.AtKept(func() {
			result := p.runner.Repeat()
			device.Free(append(result.Gradients, result.Squares...)...)
			// Like the step's own, the loss counts as infinite if the gradient is.
			if c.KeptLoss = chain.Known(result.Loss); !chain.IsFinite(result.Loss + result.NormSq) {
				c.KeptLoss = chain.Known(chain.MaxMagnitude)
			}
		})
	}
	return c
}

// Abandon forgets a batch whose step has failed.
func (p *Pipeline) Abandon() {
	if p.runner.IsBusy() {
		p.runner.Abandon()
		p.Err = p.try(p.optimizer.ShowRate)
	}
}

// End adds the batch's gradient to the coming update, and makes the update if it is full.
func (p *Pipeline) End() error {
	if !p.runner.IsBusy() {
		return pass.ErrNotWired
	}
	err := p.try(func() {
		part := p.runner.End()
		if !chain.IsFinite(part.Loss) {
			p.zeroMetrics()
		}
		if p.Pace.count(part.Draw.Size) {
			p.Pace.GlobalStep = p.Trainer.GlobalStep() + 1
			device.Must(optimizer.GetGlobalStepVar(p.device.Store).SetValue(tensors.FromScalar(p.Pace.GlobalStep)))
		}
		if part.Set != nil {
			p.accumulator.Add(part, p.earlier)
		}
		if p.accumulator.Pending.Parts >= p.partsWanted() {
			p.update()
		}
		p.optimizer.ShowRate()
	})
	if err == nil && p.Decided && p.Decision.Skip && p.Decision.Stop {
		return fmt.Errorf("estune: %s", p.Decision.StopReason)
	}
	return err
}

// Flush makes an update from the batches that are waiting, if there are any.
func (p *Pipeline) Flush() error {
	if err := p.Ready(); err != nil {
		return err
	}
	if p.Decided = false; p.accumulator.Pending.Parts == 0 {
		return nil
	}
	return p.try(func() {
		p.optimizer.HideRate()
		p.update()
		p.optimizer.ShowRate()
	})
}

func (p *Pipeline) partsWanted() int { return p.Pace.parts(p.Chain.AskedBatch()) }

func (p *Pipeline) update() {
	u := p.accumulator.Take()
	o := p.observe(u)
	p.decide(&o, u.Last.Limits)
	p.apply(u, &o)
}

func (p *Pipeline) observe(u *accumulate.Update) chain.Observation {
	p.optimizer.Prepare(u.Weights.Set, u.Last.Hooks)
	p.history.Meet(u.Weights.Set)
	u.Probing = u.Probing && p.history.Previous.Set != nil
	o := measure.Meter{Device: p.device, Optimizer: p.optimizer}.Observe(u, p.Chain.Measure(), p.history.Origin.Set)
	o.Budget, o.FixedBatch, o.CanGoBack = p.Pace.budget(), p.Pace.FixedBatch, p.history.CanGoBack()
	o.CanAverage, o.Late = p.optimizer.CanAverage(u.Weights.Set), u.Last.IsPlanned
	u.Weights.Discard(weights.Probed, weights.Squares)
	return o
}

func (p *Pipeline) decide(o *chain.Observation, limits pass.Limits) {
	if limits.Noise != nil && p.Chain.Measure().Has(chain.MeasureNoise) {
		p.Chain.NoteOnce(chain.EventUnavailable, "the noise is measured between batches, by probes, and not from per-sample norms: "+limits.Noise.Error())
	}
	if limits.Gradients != nil && p.Chain.Measure().Has(chain.MeasureSampleGrads) {
		p.Chain.NoteOnce(chain.EventUnavailable, "per-sample gradients are not reported: "+limits.Gradients.Error())
	}
	p.Decision, p.Decided = device.Check(p.Chain.Step(o)), true
	if p.Pace.MaxBatch > 0 && p.Chain.AskedBatch() > p.Pace.MaxBatch {
		// This fails only for a batch that was too large from the start, and so fits after all.
		_ = p.Chain.RefuseBatch()
	}
}

func (p *Pipeline) apply(u *accumulate.Update, o *chain.Observation) {
	set, d := u.Weights.Set, &p.Decision
	if p.history.Extend(p.runner.Statistics, p.optimizer.State); d.Keep {
		p.history.Keep(p.runner.Statistics, p.optimizer.State)
	} else if d.GoBack {
		p.history.GoBack()
		p.zeroMetrics()
	}
	if d.Skip {
		set.Discard(weights.Gradient)
		return
	}
	if p.optimizer.SetRate(d.StepSize, o.OwnStepSize.Or(0)); o.Late {
		return
	}
	p.history.DropPrevious()
	gradients := set.Take(weights.Gradient)
	if d.Measure.Has(chain.MeasureProbe) {
		p.history.KeepPrevious(set, gradients)
	}
	if d.Average.IsSet() {
		p.history.StartLead(set)
	} else {
		p.history.DropLead()
	}
	p.optimizer.Apply(set, u.Last.Hooks, gradients, d, o.Loss)
}

// zeroMetrics restarts the metrics. gomlx's own reset leaves a moving average at NaN.
func (p *Pipeline) zeroMetrics() {
	for v := range p.device.Store.Scope(metric.Scope).IterVariables() {
		device.Must(v.SetValue(tensors.FromShape(v.Shape())))
	}
}

// Close closes the chain's plugins, and frees the adapter's graphs.
func (p *Pipeline) Close() error {
	if p.device.Reset(); p.Chain == nil {
		return nil
	}
	return p.Chain.Close()
}
