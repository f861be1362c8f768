package bench

import (
	"fmt"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
)

type lossKind string

const (
	// softmax is cross-entropy against class numbers.
	softmax lossKind = "softmax"
	// squared is half the mean squared error.
	squared lossKind = "squared"
	// binary is cross-entropy against probabilities, from logits.
	binary lossKind = "binary"
	// gaussian is the negative log-likelihood of a predicted mean and log spread, without its constant.
	gaussian lossKind = "gaussian"
)

// mean is the loss of a batch.
func (k lossKind) mean(targets, outputs *graph.Node) *graph.Node {
	switch k {
	case softmax:
		classes := outputs.Shape().Dim(-1)
		picked := graph.Mul(oneHot(targets, classes), graph.LogSoftmax(graph.Reshape(outputs, -1, classes), 1))
		return graph.MulScalar(graph.ReduceAllMean(picked), -float64(classes))
	case squared:
		return graph.MulScalar(graph.ReduceAllMean(graph.Square(graph.Sub(outputs, targets))), 0.5)
	case binary:
		return graph.ReduceAllMean(graph.Sub(graph.Softplus(outputs), graph.Mul(outputs, targets)))
	case gaussian:
		mean, logSpread := graph.SliceAxis(outputs, 1, graph.AxisElem(0)), graph.SliceAxis(outputs, 1, graph.AxisElem(1))
		standardized := graph.Mul(graph.Sub(targets, mean), graph.Exp(graph.Neg(logSpread)))
		return graph.ReduceAllMean(graph.Add(graph.MulScalar(graph.Square(standardized), 0.5), logSpread))
	}
	panic(fmt.Errorf("unknown loss %q", k))
}

// accuracy is the share of a batch's classes that are right. It is 0 for a loss that has none.
func (k lossKind) accuracy(targets, outputs *graph.Node) *graph.Node {
	if k != softmax {
		return graph.ScalarZero(outputs.Graph(), dtypes.Float32)
	}
	predicted := graph.ArgMax(graph.Reshape(outputs, -1, outputs.Shape().Dim(-1)), 1, dtypes.Int32)
	return graph.ReduceAllMean(graph.ConvertDType(graph.Equal(predicted, classNumbers(targets)), dtypes.Float32))
}

func classNumbers(targets *graph.Node) *graph.Node {
	return graph.ConvertDType(graph.Reshape(targets, -1), dtypes.Int32)
}

func oneHot(targets *graph.Node, classes int) *graph.Node {
	return graph.OneHot(classNumbers(targets), classes, dtypes.Float32)
}
