package bench

import (
	"math/rand/v2"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
)

// problem is a task's data.
type problem struct {
	// Test is nil where there is no accuracy to report.
	Train, Test *examples
	// Floor is a loss that training cannot usefully pass, or 0 where none is known.
	Floor float64
}

// examples holds inputs and targets row by row. Class and token numbers are floats too.
type examples struct {
	InputDims, TargetDims []int
	Inputs, Targets       []float32
}

func newExamples(inputDims, targetDims []int) *examples {
	return &examples{InputDims: inputDims, TargetDims: targetDims}
}

func (e *examples) add(input, target []float64) {
	for _, x := range input {
		e.Inputs = append(e.Inputs, float32(x))
	}
	for _, y := range target {
		e.Targets = append(e.Targets, float32(y))
	}
}

func (e *examples) count() int { return len(e.Inputs) / product(e.InputDims) }

func (e *examples) rows() []int32 {
	rows := make([]int32, e.count())
	for i := range rows {
		rows[i] = int32(i)
	}
	return rows
}

func (e *examples) batch(rows []int32) train.Batch {
	return train.Batch{
		Inputs: []*tensors.Tensor{gatherRows(e.Inputs, e.InputDims, rows)},
		Labels: []*tensors.Tensor{gatherRows(e.Targets, e.TargetDims, rows)},
	}
}

func gatherRows(values []float32, dims []int, rows []int32) *tensors.Tensor {
	size := product(dims)
	gathered := make([]float32, 0, size*len(rows))
	for _, row := range rows {
		gathered = append(gathered, values[int(row)*size:][:size]...)
	}
	return tensors.FromFlatDataAndDimensions(gathered, append([]int{len(rows)}, dims...)...)
}

// order lists a run's samples, in shuffled epochs.
func (e *examples) order(samples int, seed uint64) []int32 {
	random := rand.New(rand.NewPCG(seed, 0))
	rows := make([]int32, 0, samples+e.count())
	for len(rows) < samples {
		for _, row := range random.Perm(e.count()) {
			rows = append(rows, int32(row))
		}
	}
	return rows[:samples]
}
