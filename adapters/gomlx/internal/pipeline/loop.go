package pipeline

import (
	"errors"
	"iter"
	"math"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/pkg/chain"
)

// Dataset is the training data of gomlx's loop, which makes the Trainer's step itself. So this begins each batch, and the
// loop's first hook ends it.
type Dataset struct {
	train.Dataset
	Pipeline *Pipeline
}

// Iter implements train.Dataset.
func (d *Dataset) Iter() iter.Seq2[train.Batch, error] {
	p := d.Pipeline
	return func(yield func(train.Batch, error) bool) {
		if !p.Pace.isReading {
			// It is being evaluated, or read by hand.
			d.Dataset.Iter()(yield)
			return
		}
		if p.Decision.Stop {
			return
		}
		for batch, err := range d.Dataset.Iter() {
			var empty bool
			if err == nil {
				batch, empty, err = p.Begin(batch)
			}
			if empty && err == nil {
				if err = p.End(); err == nil {
					continue
				}
			}
			// A loop that fails calls no hook, and only stops reading.
			if p.Pace.isReading = yield(batch, err); !p.Pace.isReading || p.Decision.Stop {
				return
			}
		}
	}
}

// NewLoop makes the loop for a Dataset. Its hooks come ahead of the program's, which then see the weights after the update.
func NewLoop(p *Pipeline) *train.Loop {
	const first = train.Priority(math.MinInt)
	loop, h := train.NewLoop(p.Trainer), loopHooks{p}
	// An error stays, and the loop's start returns it.
	_ = p.Ready()
	loop.LoopStep = loop.LoopStep*p.Pace.Accumulate + p.Pace.SinceGlobalStep
	loop.OnStart("estune", first, h.onStart)
	loop.OnStep("estune", first, h.onStep)
	loop.OnEnd("estune", first, h.onEnd)
	return loop
}

type loopHooks struct{ *Pipeline }

func (h loopHooks) onStart(loop *train.Loop, ds train.Dataset) error {
	wrapped, ok := ds.(*Dataset)
	if !ok || wrapped.Pipeline != h.Pipeline {
		return errors.New("estune: run the loop on the data set that the estune Trainer's Dataset returns; any other wrapper, such as a prefetcher, goes inside it")
	}
	if _, ok := wrapped.Dataset.(train.DistributedDataset); ok {
		return errors.New("estune: gomlx's distributed training is not supported")
	}
	h.Abandon()
	if err := h.Ready(); err != nil {
		return err
	}
	h.Pace.loop, h.Pace.isReading, h.Decision.Stop = loop, true, false
	if h.Pace.Ended && h.Pace.Budget == 0 && !h.Pace.Overrun {
		h.Pace.Overrun = true
		h.Chain.Note("budget_unknown", "training goes on past the end of the loop, which was taken for the end of the run; "+
			"from here its length counts as unknown. Set Options.Budget to state it")
	}
	return nil
}

func (h loopHooks) onStep(loop *train.Loop, metrics []*tensors.Tensor) error {
	if err := h.End(); err != nil {
		return err
	}
	if loss := device.Scalar(metrics[0]); chain.IsFinite(loss) {
		h.Pace.LastLoss = loss
	} else {
		// The step is skipped, and gomlx's loop would end the run at this loss.
		for i := range 2 {
			metrics[i] = tensors.MustFromAnyValue(shapes.CastAsDType(h.Pace.LastLoss, metrics[i].DType()))
		}
	}
	if h.Decision.Stop {
		loop.EndStep = loop.LoopStep + 1
	}
	if loop.LoopStep+1 == loop.EndStep {
		// The program's other hooks should see the last weights.
		return h.endRun()
	}
	return nil
}

func (h loopHooks) onEnd(*train.Loop, []*tensors.Tensor) error {
	defer func() { h.Pace.loop, h.Pace.isReading = nil, false }()
	return h.endRun()
}

// endRun makes the last update from a batch that is not full, unless the budget has room to fill it.
func (h loopHooks) endRun() error {
	parts := h.accumulator.Pending.Parts
	missing := int64(h.partsWanted()-parts) * int64(h.Pace.LargestPart)
	h.Pace.Ended = h.Pace.Ended || h.Pace.Budget == 0 && h.Chain.Last().Observation.Budget > 0
	if parts == 0 || h.Pace.Budget-h.Pace.Seen >= missing {
		return nil
	}
	return h.Flush()
}
