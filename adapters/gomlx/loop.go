package gomlx

import (
	"errors"
	"iter"
	"math"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"

	"github.com/estune/estune/pkg/chain"
)

// first puts the Trainer's hooks ahead of the program's, which then see the weights after the update.
const first = train.Priority(math.MinInt)

// NewLoop stands in for train.NewLoop. Run the loop on a data set that is wrapped by Dataset.
//
// The loop's steps count the data set's batches, so a run sees the same samples however the batch grows.
func (t *Trainer) NewLoop() *train.Loop {
	loop := train.NewLoop(t.Trainer)
	// An error stays, and the loop's start returns it.
	_ = t.ready()
	loop.LoopStep = loop.LoopStep*t.accumulate + t.state.SinceGlobalStep
	loop.OnStart("estune", first, t.onStart)
	loop.OnStep("estune", first, t.onStep)
	loop.OnEnd("estune", first, t.onEnd)
	return loop
}

func (t *Trainer) onStart(loop *train.Loop, ds train.Dataset) error {
	wrapped, ok := ds.(*dataset)
	if !ok || wrapped.trainer != t {
		return errors.New("estune: run the loop on the data set that the estune Trainer's Dataset returns; any other wrapper, such as a prefetcher, goes inside it")
	}
	if _, ok := wrapped.Dataset.(train.DistributedDataset); ok {
		return errors.New("estune: gomlx's distributed training is not supported")
	}
	t.abandon()
	if err := t.ready(); err != nil {
		return err
	}
	t.loop, t.decision.Stop = loop, false
	if t.state.Ended && t.options.Budget == 0 && !t.state.Overrun {
		t.state.Overrun = true
		t.chain.Note("budget_unknown", "training goes on past the end of the loop, which was taken for the end of the run; "+
			"from here its length counts as unknown. Set Options.Budget to state it")
	}
	return nil
}

func (t *Trainer) onStep(loop *train.Loop, metrics []*tensors.Tensor) error {
	if err := t.finish(metrics); err != nil {
		return err
	}
	if loss := scalar(metrics[0]); chain.IsFinite(loss) {
		t.state.LastLoss = loss
	} else {
		// The step is skipped, and gomlx's loop would end the run at this loss.
		for i := range 2 {
			metrics[i] = tensors.MustFromAnyValue(shapes.CastAsDType(t.state.LastLoss, metrics[i].DType()))
		}
	}
	if t.decision.Stop {
		loop.EndStep = loop.LoopStep + 1
	}
	if loop.LoopStep+1 == loop.EndStep {
		// The program's other hooks should see the last weights.
		return t.endRun()
	}
	return nil
}

func (t *Trainer) onEnd(*train.Loop, []*tensors.Tensor) error {
	defer func() { t.loop = nil }()
	return t.endRun()
}

// endRun makes the last update from a batch that is not full, unless the budget has room to fill it.
func (t *Trainer) endRun() error {
	missing := int64(t.partsWanted()-t.state.Pending.Parts) * int64(t.state.LargestPart)
	t.state.Ended = t.state.Ended || t.options.Budget == 0
	if t.state.Pending.Parts == 0 || t.options.Budget-t.state.Seen >= missing {
		return nil
	}
	return t.Flush()
}

// budget is the length of the run in samples, or 0 if it is unknown.
func (t *Trainer) budget() int64 {
	if t.options.Budget > 0 || t.loop == nil || t.loop.EndStep < 0 || t.state.Overrun {
		return t.options.Budget
	}
	meanSize := float64(t.state.Seen) / float64(max(1, t.state.Batches))
	return t.state.Seen + int64(meanSize*float64(max(0, t.loop.EndStep-t.loop.LoopStep-1)))
}

// Dataset wraps the training data for the loop from NewLoop. It must be the outermost wrapper: any prefetching goes
// inside it.
func (t *Trainer) Dataset(ds train.Dataset) train.Dataset { return &dataset{ds, t} }

type dataset struct {
	train.Dataset
	trainer *Trainer
}

func (d *dataset) Iter() iter.Seq2[train.Batch, error] {
	t := d.trainer
	return func(yield func(train.Batch, error) bool) {
		if t.loop == nil {
			// It is being evaluated, or read by hand.
			d.Dataset.Iter()(yield)
			return
		}
		if t.decision.Stop {
			return
		}
		for batch, err := range d.Dataset.Iter() {
			var empty bool
			if err == nil {
				batch, empty, err = t.begin(batch)
			}
			if empty && err == nil {
				if err = t.finish(nil); err == nil {
					continue
				}
			}
			if !yield(batch, err) || t.decision.Stop {
				return
			}
		}
	}
}
