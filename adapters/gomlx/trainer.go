// Package gomlx drops estune into a gomlx training program.
//
// A step has three parts. The trainer's graph computes the gradient and leaves the weights alone; the chain decides
// from a few sums over it; then the program's own optimizer is applied at the decided rate, or not at all.
package gomlx

import (
	"fmt"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// Options configures a Trainer. The zero value chooses the step size and the batch size, and logs nothing.
type Options struct {
	// Recipe describes the chain.
	Recipe recipe.Options
	// Chain is a ready chain, used in place of Recipe.
	Chain *chain.Chain
	// Budget is the length of the whole run in samples. If it is 0, the run ends where the Loop does.
	Budget int64
	// FixedBatch keeps the batch at its starting size.
	FixedBatch bool
	// MaxBatch, if it is not 0, is the largest batch that the program can take. The chain is refused a larger one.
	MaxBatch int
}

// Trainer is a train.Trainer whose steps a chain decides. Train with its own TrainStep, or with its NewLoop and
// Dataset together. It is not safe for concurrent use.
type Trainer struct {
	*train.Trainer

	options Options
	modelFn train.ModelFn
	lossFn  train.LossFn
	rule    *updateRule
	chain   *chain.Chain
	// err ends all training: the Trainer was built wrongly, or a step failed halfway.
	err error

	// accumulate is the number of batches in an update before any growth.
	accumulate int
	loop       *train.Loop
	state      state
	decision   chain.Decision
	updated    bool
	// unresolved says that a restored state has yet to find its tensors.
	unresolved bool

	weights  weightIndex
	programs programs
	// passes describes each graph that the train.Trainer has built.
	passes    map[graph.GraphId]*pass
	executors map[variant]*executor
	nodes     batchNodes
	latest    *pass

	// inFlight is set from a batch's begin to its finish.
	inFlight bool
	batch    flight
	// sampleGrads are those of the coming update, if they were asked for.
	sampleGrads [][]float64
}

// NewTrainer takes the arguments of train.NewTrainer, and options. The optimizer is gomlx's SGD, one of its Adam
// family, or Momentum. Like train.NewTrainer it returns no error: Err and the first step report a wrong argument.
func NewTrainer[M train.ModelFnCompatible](backend compute.Backend, store *model.Store, modelFn M, lossFn train.LossFn,
	opt optimizer.Interface, trainMetrics, evalMetrics []metric.Interface, options Options,
) *Trainer {
	t := &Trainer{
		options: options, modelFn: canonical(modelFn), lossFn: lossFn, chain: options.Chain, accumulate: 1,
		weights:   newWeightIndex(store),
		programs:  programs{backend: backend, store: store},
		passes:    map[graph.GraphId]*pass{},
		executors: map[variant]*executor{},
	}
	t.Trainer = train.NewTrainer(backend, store, train.ModelFn(t.modelGraph), t.watchedLoss(), interceptor{t, opt}, trainMetrics, evalMetrics)
	t.WithMaxExecutors(variantsPerSpec * train.DefaultMaxExecutors).OnExecCreation(t.attach)
	keepArena(backend)
	t.rule, t.err = ruleOf(opt)
	if t.err == nil && (options.Budget < 0 || options.MaxBatch < 0) {
		t.err = fmt.Errorf("the budget is %d and the largest batch %d; neither can be negative", options.Budget, options.MaxBatch)
	}
	if t.err == nil && t.chain == nil {
		t.chain, t.err = recipe.New(options.Recipe)
	}
	if t.err != nil {
		t.err = fmt.Errorf("estune: %w", t.err)
	}
	return t
}

// Err is the error that keeps the Trainer from training, if there is one.
func (t *Trainer) Err() error { return t.err }

// Chain is the chain that decides. Its Last method gives the latest observation and signals.
func (t *Trainer) Chain() *chain.Chain { return t.chain }

// Decision is the chain's latest decision.
func (t *Trainer) Decision() chain.Decision { return t.decision }

// Decided reports whether the latest batch ended in a decision. It did not if it only joined a larger batch.
func (t *Trainer) Decided() bool { return t.updated }

// AccumulateGradients makes each update from n batches, weighted by their sizes, before any growth. It may be called
// again in mid-run.
func (t *Trainer) AccumulateGradients(n int) error {
	if n < 1 {
		return fmt.Errorf("estune: cannot accumulate gradients over %d batches", n)
	}
	t.accumulate = n
	return nil
}

// NumAccumulatingSteps is what AccumulateGradients set, or 1.
func (t *Trainer) NumAccumulatingSteps() int { return t.accumulate }

// TrainStep takes over one batch, as train.Trainer's does, and returns its metrics. Once the batch size has grown,
// several calls make one update; call Flush after the last.
func (t *Trainer) TrainStep(batch train.Batch) ([]*tensors.Tensor, error) {
	batch, empty, err := t.begin(batch)
	if err != nil {
		return nil, err
	}
	if empty {
		return nil, t.finish(nil)
	}
	metrics, err := t.Trainer.TrainStep(batch)
	if err != nil {
		t.abandon()
		return nil, err
	}
	return metrics, t.finish(metrics)
}

// Flush makes an update from the batches that are waiting to fill a larger one, if there are any.
func (t *Trainer) Flush() error {
	if err := t.ready(); err != nil {
		return err
	}
	t.updated = false
	if t.state.Pending.Parts == 0 {
		return nil
	}
	return t.guarded(t.update)
}

// Close closes the chain's plugins, and frees the graphs that the Trainer has added to gomlx's.
func (t *Trainer) Close() error {
	t.programs.reset()
	if t.chain == nil {
		return nil
	}
	return t.chain.Close()
}
