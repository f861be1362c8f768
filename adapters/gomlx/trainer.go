// Package gomlx drops estune into a gomlx training program.
//
// A step has three parts. The trainer's graph computes the gradient and leaves the weights alone; the chain decides
// from a few sums over it; then the program's own optimizer is applied at the decided rate, or not at all.
package gomlx

import (
	"errors"
	"fmt"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/gomlx/internal/pass"
	"github.com/estune/estune/adapters/gomlx/internal/pipeline"
	"github.com/estune/estune/adapters/gomlx/internal/private"
	"github.com/estune/estune/adapters/gomlx/internal/update"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

// Options configures a Trainer. The zero value chooses the step size and the batch size, and logs nothing.
type Options struct {
	// Recipe describes the chain.
	Recipe recipe.Options
	// Chain is a ready chain, used in place of Recipe. Evaluations still go to the Recipe's Logger.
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
	pipeline *pipeline.Pipeline
	logger   *zerolog.Logger
}

// NewTrainer takes the arguments of train.NewTrainer, and options. The optimizer is any whose update is proportional to
// optimizer.LearningRateVar. Like train.NewTrainer it returns no error: Err and the first step report a wrong argument.
func NewTrainer[M train.ModelFnCompatible](backend compute.Backend, store *model.Store, modelFn M, lossFn train.LossFn,
	opt optimizer.Interface, trainMetrics, evalMetrics []metric.Interface, options Options,
) *Trainer {
	form, err := formOf(opt)
	if err == nil && (options.Budget < 0 || options.MaxBatch < 0) {
		err = fmt.Errorf("the budget is %d and the largest batch %d; neither can be negative", options.Budget, options.MaxBatch)
	}
	if err == nil && options.Chain == nil {
		options.Chain, err = recipe.New(options.Recipe)
	}
	p := pipeline.New(pipeline.Config{
		Backend: backend, Store: store, Optimizer: opt, Form: form, Chain: options.Chain,
		Program: pass.Program{Model: private.ModelFn(modelFn), Loss: lossFn, TrainMetrics: trainMetrics, EvalMetrics: evalMetrics, DrawOf: drawOf},
		Sizes:   pipeline.Sizes{Budget: options.Budget, FixedBatch: options.FixedBatch, MaxBatch: options.MaxBatch, Accumulate: 1},
	})
	if err != nil {
		p.Err = fmt.Errorf("estune: %w", err)
	}
	return &Trainer{p.Trainer, p, options.Recipe.Logger}
}

func formOf(opt optimizer.Interface) (update.Form, error) {
	switch opt := opt.(type) {
	case nil:
		return update.Form{}, errors.New("the optimizer is nil")
	case *Momentum:
		return formOf(*opt)
	case Momentum:
		direct := opt
		direct.Beta = 0
		return update.Form{Optimizer: chain.Optimizer{Momentum: opt.Beta, Nesterov: opt.Nesterov}, Direct: direct}, opt.validate()
	}
	return update.Form{Optimizer: chain.Optimizer{Measured: true}}, nil
}

// Err is the error that keeps the Trainer from training, if there is one.
func (t *Trainer) Err() error { return t.pipeline.Err }

// Chain is the chain that decides. Its Last method gives the latest observation and signals.
func (t *Trainer) Chain() *chain.Chain { return t.pipeline.Chain }

// Decision is the chain's latest decision.
func (t *Trainer) Decision() chain.Decision { return t.pipeline.Decision }

// Decided reports whether the latest batch ended in a decision. It did not if it only joined a larger batch.
func (t *Trainer) Decided() bool { return t.pipeline.Decided }

// AccumulateGradients makes each update from n batches, weighted by their sizes, before any growth. It may be called
// again in mid-run.
func (t *Trainer) AccumulateGradients(n int) error {
	if n < 1 {
		return fmt.Errorf("estune: cannot accumulate gradients over %d batches", n)
	}
	t.pipeline.Pace.Accumulate = n
	return nil
}

// NumAccumulatingSteps is what AccumulateGradients set, or 1.
func (t *Trainer) NumAccumulatingSteps() int { return t.pipeline.Pace.Accumulate }

// NewLoop stands in for train.NewLoop. Run the loop on a data set that is wrapped by Dataset.
//
// The loop's steps count the data set's batches, so a run sees the same samples however the batch grows.
func (t *Trainer) NewLoop() *train.Loop { return pipeline.NewLoop(t.pipeline) }

// Dataset wraps the training data for the loop from NewLoop. It must be the outermost wrapper: any prefetching goes
// inside it.
func (t *Trainer) Dataset(ds train.Dataset) train.Dataset {
	return &pipeline.Dataset{Dataset: ds, Pipeline: t.pipeline}
}

// TrainStep takes over one batch, as train.Trainer's does, and returns its metrics. Once the batch size has grown,
// several calls make one update; call Flush after the last.
func (t *Trainer) TrainStep(batch train.Batch) (metrics []*tensors.Tensor, err error) {
	batch, empty, err := t.pipeline.Begin(batch)
	if err != nil {
		return nil, err
	}
	if !empty {
		if metrics, err = t.Trainer.TrainStep(batch); err != nil {
			t.pipeline.Abandon()
			return nil, err
		}
	}
	return metrics, t.pipeline.End()
}

// Flush makes an update from the batches that are waiting to fill a larger one, if there are any.
func (t *Trainer) Flush() error { return t.pipeline.Flush() }

// Save returns the state of the Trainer and its chain, for a program with checkpoints of its own. These must also hold
// every variable of the store, under whose scope /estune shapes change from step to step. gomlx's checkpoints need no
// call: they hold both.
func (t *Trainer) Save() ([]byte, error) { return t.pipeline.Save() }

// Restore loads what Save wrote. After an error the state is as it was.
func (t *Trainer) Restore(data []byte) error { return t.pipeline.Restore(data) }

// Close closes the chain's plugins, and frees the graphs that the Trainer has added to gomlx's.
func (t *Trainer) Close() error { return t.pipeline.Close() }
