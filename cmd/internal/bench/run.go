package bench

import (
	"errors"
	"slices"
	"strings"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/pkg/chain"
)

// trial is one training run of a task.
type trial struct {
	task    *task
	problem *problem
	seed    uint64
	rates   rates
	backend compute.Backend
	store   *model.Store
}

func (t *trial) model(scope *model.Scope, x *graph.Node) *graph.Node {
	return network{t.task.Layers, t.seed}.forward(scope, x)
}

func (t *trial) loss(labels, outputs []*graph.Node) *graph.Node {
	return graph.AddScalar(t.task.Loss.mean(labels[0], outputs[0]), t.task.Offset)
}

// errDiverged ends a run whose loss is no longer finite.
var errDiverged = errors.New("the run diverged")

// feed passes the run's batches to step. If the trial has rates it also sets the optimizer's own rate.
func (t *trial) feed(step func(train.Batch) ([]*tensors.Tensor, error)) error {
	order := t.problem.Train.order(t.task.Steps*t.task.Batch, t.seed)
	for k := range t.task.Steps {
		if t.rates.peak > 0 {
			rate := tensors.FromScalar(float32(t.rates.at(k, t.task.Steps)))
			if err := optimizer.LearningRateVar(t.store.RootScope(), dtypes.Float32, 0).SetValue(rate); err != nil {
				return err
			}
		}
		metrics, err := step(t.problem.Train.batch(order[k*t.task.Batch:][:t.task.Batch]))
		if err != nil {
			return err
		}
		loss := float64(tensors.ToScalar[float32](metrics[0]))
		if err := (train.Batch{Inputs: metrics}).Finalize(); err != nil {
			return err
		}
		if !chain.IsFinite(loss) {
			return errDiverged
		}
	}
	return nil
}

// trainPlain trains with gomlx alone, so that the baseline owes nothing to estune.
func (t *trial) trainPlain() error {
	trainer := train.NewTrainer(t.backend, t.store, t.model, t.loss, newOptimizer(t.task.Optimizer), nil, nil)
	defer trainer.ResetComputationGraphs()
	return t.feed(trainer.TrainStep)
}

// trainTuned trains through the drop-in, and counts its updates in r.
func (t *trial) trainTuned(m method, options estune.Options, r *Result) error {
	opt := newOptimizer(t.task.Optimizer)
	if m.Measured {
		opt = undescribed{opt}
	}
	trainer := estune.NewTrainer(t.backend, t.store, t.model, t.loss, opt, nil, nil, options)
	if err := trainer.Err(); err != nil {
		return err
	}
	trainer.Chain().Warnings = nil
	defer trainer.ResetComputationGraphs()
	err := t.feed(trainer.TrainStep)
	if err == nil {
		err = trainer.Flush()
	}
	r.Updates = int(trainer.Chain().Steps())
	return errors.Join(err, trainer.Chain().Err(), trainer.Close())
}

// evaluate returns the mean loss, without the task's offset, and the accuracy.
func (t *trial) evaluate(e *examples) (loss, accuracy float64, err error) {
	exec, err := model.NewExec(t.backend, t.store, func(scope *model.Scope, x, y *graph.Node) (_, _ *graph.Node) {
		outputs := t.model(scope, x)
		return t.task.Loss.mean(y, outputs), t.task.Loss.accuracy(y, outputs)
	})
	if err != nil {
		return 0, 0, err
	}
	defer exec.Finalize()
	rows := e.rows()
	for chunk := range slices.Chunk(rows, 512) {
		batch := e.batch(chunk)
		means, err := exec.Call(batch.Inputs[0], batch.Labels[0])
		if err != nil {
			return 0, 0, err
		}
		share := float64(len(chunk)) / float64(len(rows))
		loss += share * float64(tensors.ToScalar[float32](means[0]))
		accuracy += share * float64(tensors.ToScalar[float32](means[1]))
		if err := batch.Finalize(); err != nil {
			return 0, 0, err
		}
	}
	return loss, accuracy, nil
}

// score fills in how the run ended.
func (t *trial) score(r *Result) error {
	loss, _, err := t.evaluate(t.problem.Train)
	if err != nil {
		return err
	}
	if !chain.IsFinite(loss) {
		return errDiverged
	}
	r.Loss = loss - t.problem.Floor
	if t.problem.Test != nil {
		_, r.Accuracy, err = t.evaluate(t.problem.Test)
	}
	return err
}

// weights copies the network's variables into a store of their own.
func (t *trial) weights() (*model.Store, error) {
	store := model.NewStore()
	for v := range t.store.IterVariables() {
		if strings.HasPrefix(v.Path(), "/"+networkScope+"/") {
			value, err := v.MustValue().LocalClone()
			if err != nil {
				return nil, err
			}
			store.VariableWithValue(v.Path(), value).SetTrainable(v.Trainable)
		}
	}
	return store, nil
}

// pretrain replaces the trial's weights with ones trained on another problem.
func (t *trial) pretrain(source *problem) (err error) {
	recipe := task{Layers: t.task.Layers, Loss: t.task.Loss, Optimizer: adamW, Batch: 64, Steps: 600}
	earlier := trial{task: &recipe, problem: source, seed: t.seed, rates: rates{peak: 0.01}, backend: t.backend, store: t.store}
	if err := earlier.trainPlain(); err != nil {
		return err
	}
	t.store, err = earlier.weights()
	return err
}
