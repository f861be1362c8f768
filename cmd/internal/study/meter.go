package study

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"

	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/adapters/gomlx/sampled"
	"github.com/estune/estune/cmd/internal/run"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/sampler"
)

// meter measures the three quantities of the ES inequality, and changes no variable.
//
// All three belong to one function f: the model in training mode, on batches of the run's size, with each sample under
// one augmentation that stays the same throughout the study.
type meter struct {
	task *run.Task
	// statistics are batch norm's, which couples the samples of a batch.
	weights, statistics []*model.Variable
	summing, squaring   *model.Exec
	// order is the shuffle in which the full pass goes, and views has each sample's augmentation.
	order []int
	views []uint64
}

func newMeter(task *run.Task) (*meter, error) {
	// Before the first step the variables do not exist yet, and compiling the model creates them.
	forward, err := model.NewExec(task.Backend, task.Store, func(scope *model.Scope, inputs []*graph.Node) []*graph.Node {
		return task.Model(scope, nil, inputs)
	})
	if err != nil {
		return nil, err
	}
	defer forward.Finalize()
	if _, err := forward.Compile(task.Data.Train.Batch([]int{0}, nil).Inputs[0].Shape()); err != nil {
		return nil, err
	}
	random := rand.New(rand.NewPCG(0, 0))
	m := &meter{task: task, order: random.Perm(task.Data.Train.Len())}
	for range m.order {
		m.views = append(m.views, random.Uint64())
	}
	for v := range models.Variables(task.Store) {
		if v.Trainable {
			m.weights = append(m.weights, v)
		} else {
			m.statistics = append(m.statistics, v)
		}
	}
	if m.summing, err = model.NewExec(task.Backend, task.Store, m.sumGraph); err != nil {
		return nil, err
	}
	m.squaring, err = model.NewExec(task.Backend, task.Store, func(scope *model.Scope, batch []*graph.Node) *graph.Node {
		_, gradients := m.differentiate(scope, batch)
		return normSq(gradients)
	})
	if err == nil {
		m.squaring.SetMaxCache(-1)
	}
	return m, err
}

// differentiate takes a batch as its input and its labels.
func (m *meter) differentiate(scope *model.Scope, batch []*graph.Node) (batchLoss *graph.Node, gradients []*graph.Node) {
	g := batch[0].Graph()
	for _, v := range m.statistics {
		defer v.SetNodeValue(v.NodeValue(g)) // puts back the value from before the model ran
	}
	scope.SetTraining(g, true)
	batchLoss = loss.SparseCategoricalCrossEntropyLogits(batch[1:], m.task.Model(scope, nil, batch[:1]))
	var weights []*graph.Node
	for _, v := range m.weights {
		weights = append(weights, v.NodeValue(g))
	}
	return batchLoss, autodiff.Gradient(batchLoss, weights...)
}

// sumGraph takes a sum of gradients, which stays on the device, a batch's share of it, and the batch. It returns the new
// sum, its squared norm and the batch's loss.
func (m *meter) sumGraph(scope *model.Scope, args []*graph.Node) []*graph.Node {
	share := args[len(m.weights)]
	batchLoss, sum := m.differentiate(scope, args[len(m.weights)+1:])
	for i, gradient := range sum {
		sum[i] = graph.Add(args[i], graph.Mul(gradient, share))
	}
	return append(sum, normSq(sum), batchLoss)
}

func normSq(parts []*graph.Node) *graph.Node {
	sum := graph.ScalarZero(parts[0].Graph(), dtypes.Float64)
	for _, part := range parts {
		rows := graph.ReduceSum(graph.Square(part), -1) // a long float32 sum would drift
		sum = graph.Add(sum, graph.ReduceAllSum(graph.ConvertDType(rows, dtypes.Float64)))
	}
	return sum
}

// call runs exec on the leading tensors and the batch, and frees them all.
func call(ctx context.Context, exec *model.Exec, batch train.Batch, leading ...*tensors.Tensor) ([]*tensors.Tensor, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	batch.Inputs = slices.Concat(leading, batch.Inputs)
	var args []any
	for _, tensor := range slices.Concat(batch.Inputs, batch.Labels) {
		args = append(args, tensor)
	}
	results, err := exec.Call(args...)
	return results, errors.Join(err, batch.Finalize())
}

func (m *meter) gather(indices []int, _ []uint64) train.Batch {
	views := make([]uint64, len(indices))
	for j, i := range indices {
		views[j] = m.views[i]
	}
	return m.task.Data.Train.Batch(indices, views)
}

// uncoupledBatch is the full pass's batch where its size does not change the result.
const uncoupledBatch = 256

// full takes the loss and the gradient's squared norm over all samples.
func (m *meter) full(ctx context.Context) (loss, gradNormSq float64, err error) {
	n, size := len(m.order), m.task.Settings.Batch
	if len(m.statistics) == 0 {
		size = max(size, uncoupledBatch)
	}
	var sum []*tensors.Tensor
	for _, v := range m.weights {
		sum = append(sum, tensors.FromShape(v.Shape()))
	}
	// The batches differ by one sample at most, as a short last one would have poor batch-norm statistics.
	batches := (n + size - 1) / size
	for b := range batches {
		indices := m.order[b*n/batches : (b+1)*n/batches]
		share := float64(len(indices)) / float64(n)
		results, err := call(ctx, m.summing, m.gather(indices, nil), append(sum, tensors.FromScalar(float32(share)))...)
		if err != nil {
			return 0, 0, err
		}
		sum, gradNormSq = results[:len(sum)], tensors.ToScalar[float64](results[len(sum)])
		loss += share * float64(tensors.ToScalar[float32](results[len(sum)+1]))
	}
	return loss, gradNormSq, nil
}

// secondMoment is the mean ‖g‖² of draws batches from a sampler like the run's, which starts from seed.
func (m *meter) secondMoment(ctx context.Context, draws int, seed uint64) (mean float64, err error) {
	s, err := sampler.New(m.task.Settings.Sampler, len(m.order), m.task.Settings.Batch, seed)
	if err != nil {
		return 0, err
	}
	var draw sampler.Batch
	for range draws {
		s.Draw(&draw)
		results, err := call(ctx, m.squaring, sampled.Assemble(&draw, s.State(), m.gather))
		if err != nil {
			return 0, err
		}
		mean += tensors.ToScalar[float64](results[0]) / float64(draws)
	}
	return mean, nil
}

func (m *meter) measure(ctx context.Context, draws int, seed uint64) (row es.Row, err error) {
	row.Weight = 1
	if row.Loss, row.FullGradNormSq, err = m.full(ctx); err == nil {
		row.Moment, err = m.secondMoment(ctx, draws, seed)
	}
	return row, err
}
