package run

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train/loss"

	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/pkg/chain"
)

const evaluationBatch = 100

// evaluator scores the model in inference mode, without augmentation. It changes no variable.
type evaluator struct{ exec *model.Exec }

// score is unknown if the loss overflows.
type score struct{ loss, accuracy chain.Value }

func newEvaluator(task *Task) (evaluator, error) {
	exec, err := model.NewExec(task.Backend, task.Store, func(scope *model.Scope, inputs, labels *graph.Node) (_, _ *graph.Node) {
		logits := task.Model(scope, nil, []*graph.Node{inputs})
		right := graph.Equal(graph.InsertAxes(graph.ArgMax(logits[0], -1, labels.DType()), -1), labels)
		return loss.SparseCategoricalCrossEntropyLogits([]*graph.Node{labels}, logits),
			graph.ReduceAllMean(graph.ConvertDType(right, dtypes.Float32))
	})
	return evaluator{exec}, err
}

// score uses at most limit samples, which are spread evenly over the split.
func (e evaluator) score(ctx context.Context, split data.Samples, limit int) (score, error) {
	indices := make([]int, min(limit, split.Len()))
	for j := range indices {
		indices[j] = int(int64(j) * int64(split.Len()) / int64(len(indices)))
	}
	var lossSum, accuracySum float64
	for chunk := range slices.Chunk(indices, evaluationBatch) {
		if err := ctx.Err(); err != nil {
			return score{}, err
		}
		batch := split.Batch(chunk, nil)
		loss, accuracy, err := e.exec.Call2(batch.Inputs[0], batch.Labels[0])
		if err == nil {
			err = batch.Finalize()
		}
		if err != nil {
			return score{}, fmt.Errorf("evaluating: %w", err)
		}
		lossSum += float64(tensors.ToScalar[float32](loss)) * float64(len(chunk))
		accuracySum += float64(tensors.ToScalar[float32](accuracy)) * float64(len(chunk))
	}
	if !chain.IsFinite(lossSum) {
		return score{}, nil
	}
	// Rounding takes off the float32 noise, so that 800 of 1,000 is 0.8.
	const digits = 1e6
	count := float64(len(indices))
	return score{chain.Known(lossSum / count), chain.Known(math.Round(accuracySum/count*digits) / digits)}, nil
}

// evaluations is how often a run evaluates on the test split: as often as a tenth of its work allows, at a third of a
// training sample's cost for each test sample.
func evaluations(task *Task) int {
	const most = 40
	return int(min(most, max(1, 3*task.budget()/10/int64(task.Data.Test.Len()))))
}

// Due reports whether one of times evenly spaced moments of a run falls on this step, counted from 1. The last does on
// the last step.
func Due(step, steps, times int) bool {
	return int64(step)*int64(times)/int64(steps) != int64(step-1)*int64(times)/int64(steps)
}
