package gomlx

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/pkg/chain"
)

// flight is the batch between begin and finish.
type flight struct {
	draw    Draw
	rows    int
	empty   bool
	variant variant
	// probed are the gradients at the previous weights, if a probe is being taken.
	probed    []*tensors.Tensor
	keptLoss  chain.Value
	rehearsal *rehearsal
	pass      *pass
	results   []*tensors.Tensor
	// sums are the pass's own, which is all that most steps need.
	sums sums
}

func (f *flight) checkResults() {
	if f.pass == nil {
		panic(errors.New("the gradients did not arrive: the node logger of one of the trainer's executors was replaced"))
	}
}

var (
	errForeignAccumulation = errors.New("estune: call AccumulateGradients on the estune Trainer; " +
		"the train.Trainer's own gives unequal batches equal weight, and a wrong step when its count changes")
	errUnfinished = errors.New("estune: a batch was drawn before the last one's step was made; while a loop runs, " +
		"only it may read the wrapped data set")
)

// ready loads a checkpoint's state, if one has come since the last step.
func (t *Trainer) ready() error {
	if t.err != nil {
		return t.err
	}
	if t.Trainer.NumAccumulatingSteps() != 0 {
		return errForeignAccumulation
	}
	if t.Store() != t.weights.store {
		return errors.New("estune: the trainer's store cannot be changed; build a new Trainer")
	}
	return t.guarded(t.adoptState)
}

// begin takes what must be measured before the train.Trainer frees the batch, and selects its graph.
func (t *Trainer) begin(batch train.Batch) (_ train.Batch, empty bool, err error) {
	if t.inFlight {
		return batch, false, errUnfinished
	}
	t.inFlight = true
	defer func() { t.inFlight = err == nil }()
	if err := t.ready(); err != nil {
		return batch, false, err
	}
	draw, rows, err := drawOf(batch)
	if err != nil {
		return batch, false, fmt.Errorf("estune: %w", err)
	}
	t.batch, t.updated = flight{draw: draw, rows: rows, empty: rows == 0, variant: variant{spec: draw.Spec}}, false
	pending := &t.state.Pending
	if pending.Parts == 0 {
		*pending, t.sampleGrads = accumulation{Probing: t.state.Previous.set != nil}, nil
	}
	if rows == 0 {
		return batch, true, batch.Finalize()
	}
	batch = t.askOfSamples(batch)
	if pending.Probing {
		err = t.guarded(func() { t.batch.probed = t.probe(batch) })
	}
	if t.chain.Measure().Has(chain.MeasureKeptLoss) && t.state.Good != nil && t.state.Origin.set != nil && err == nil {
		err = t.guarded(func() { t.batch.keptLoss = chain.Known(t.keptLoss(batch)) })
	}
	return batch, false, err
}

// abandon forgets the batch in flight.
func (t *Trainer) abandon() {
	t.batch, t.inFlight = flight{}, false
}

// finish adds the batch's gradient to the coming update, and makes the update if it is full. An empty batch has no
// metrics.
func (t *Trainer) finish(metrics []*tensors.Tensor) error {
	defer t.abandon()
	if !t.inFlight {
		return errNotWired
	}
	err := t.guarded(func() {
		var loss, normSq float64
		if metrics != nil {
			b := &t.batch
			b.checkResults()
			t.takeSums()
			loss, normSq, t.latest = b.sums[batchLoss], b.sums[gradNormSq], b.pass
		}
		if !chain.IsFinite(loss) {
			t.zeroMetrics()
		}
		t.state.LargestPart = max(t.state.LargestPart, t.batch.draw.Size)
		t.state.Batches, t.state.Seen = t.state.Batches+1, t.state.Seen+int64(t.batch.draw.Size)
		t.gather(loss, normSq)
		t.countBatch()
		if t.state.Pending.Parts >= t.partsWanted() {
			t.update()
		}
	})
	if err == nil && t.updated && t.decision.Skip && t.decision.Stop {
		return fmt.Errorf("estune: %s", t.decision.StopReason)
	}
	return err
}

// zeroMetrics restarts the metrics. gomlx's own reset leaves a moving average at NaN.
func (t *Trainer) zeroMetrics() {
	for v := range t.Store().Scope(metric.Scope).IterVariables() {
		must(v.SetValue(tensors.FromShape(v.Shape())))
	}
}

// countBatch advances gomlx's global step as if the batch had never grown, so that a program's step counts, schedules
// and resumed runs keep their length in samples.
func (t *Trainer) countBatch() {
	if t.state.SinceGlobalStep++; t.state.SinceGlobalStep >= t.accumulate {
		t.state.SinceGlobalStep, t.state.GlobalStep = 0, t.GlobalStep()+1
		must(optimizer.GetGlobalStepVar(t.Store()).SetValue(tensors.FromScalar(t.state.GlobalStep)))
	}
}

// partsWanted is the number of batches in an update. Growth is by whole batches, which keeps the compiled shapes,
// the memory and the batch-norm statistics as they were.
func (t *Trainer) partsWanted() int {
	return max(t.accumulate, int(math.Round(float64(t.state.Asked)/float64(max(1, t.state.LargestPart)))))
}

// update has the chain decide on the gathered gradient, and carries the decision out.
func (t *Trainer) update() {
	pending := &t.state.Pending
	set := pending.Weights.set
	t.average()
	observation := t.observe()
	decision, err := t.chain.Step(&observation)
	must(err)
	t.decision, t.updated, t.state.Refused = decision, true, 0
	t.programs.discard(set, probed, squares)
	t.keepOrGoBack()
	if decision.Skip {
		t.programs.discard(set, gradient)
	} else {
		t.follow(decision.BatchSize, observation.BatchSize)
		t.apply(decision.StepSize, decision.Measure.Has(chain.MeasureProbe) || t.needsProbeForNoise(decision.Measure))
	}
	*pending = accumulation{}
}

func (t *Trainer) keepOrGoBack() {
	switch s := &t.state; {
	case t.decision.Keep:
		paths := s.Origin.set.paths
		for _, p := range t.passes {
			paths = slices.Concat(paths, p.statistics)
		}
		s.Good = keepCopy(t.Store(), slices.Concat(paths, t.rule.state))
	case t.decision.GoBack:
		s.Good.putBack(t.Store(), t.rule.state)
		t.dropPrevious()
		t.zeroMetrics()
	}
}

// follow takes up the batch size that the chain asks for. If nothing asks, the decision repeats the size observed,
// which may be that of an epoch's short last batch.
func (t *Trainer) follow(asked, observed int) {
	switch {
	case asked == observed || t.options.FixedBatch:
	case t.options.MaxBatch > 0 && asked > t.options.MaxBatch:
		t.state.Refused = asked
	default:
		t.state.Asked = asked
	}
}

func scalar(t *tensors.Tensor) float64 { return shapes.ConvertTo[float64](t.Value()) }
