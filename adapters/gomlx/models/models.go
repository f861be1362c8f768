// Package models holds the built-in gomlx models. Each takes one input with the batch on its first axis, images with
// their channels last, and returns one output: logits, or predictions for regression.
package models

import (
	"iter"
	"math"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/model"
)

// Fn is a model function as train.NewTrainer takes it.
type Fn = func(scope *model.Scope, spec any, inputs []*graph.Node) []*graph.Node

const modelScope = "model"

// NewStore returns an empty store whose initial weights and random state follow from seed.
func NewStore(seed int64) *model.Store {
	store := model.NewStore()
	store.SetParam(model.ParamInitialSeed, seed)
	return store
}

// Variables yields the weights and statistics of the built-in model in store, once its graph has been built.
func Variables(store *model.Store) iter.Seq[*model.Variable] {
	return store.Scope("/" + modelScope).IterVariables()
}

// Parameters counts the trainable values among Variables.
func Parameters(store *model.Store) int {
	count := 0
	for variable := range Variables(store) {
		if variable.Trainable {
			count += variable.Shape().Size()
		}
	}
	return count
}

// Linear is one dense layer on the flattened input.
func Linear(outputs int) Fn { return MLP(outputs) }

// MLP has one ReLU layer for each of widths, on the flattened input.
func MLP(outputs int, widths ...int) Fn {
	return single(func(scope *model.Scope, x *graph.Node) *graph.Node {
		x = flatten(x)
		for i, width := range widths {
			x = activation.Relu(dense(scope.In("hidden%d", i), x, width, reluGain))
		}
		return dense(scope.In("output"), x, outputs, outputGain)
	})
}

// CNN has two 3×3 convolutions of width and 2·width channels, each with ReLU and 2×2 max pooling, and a dense layer.
func CNN(outputs, width int) Fn {
	return single(func(scope *model.Scope, x *graph.Node) *graph.Node {
		for i := range 2 {
			x = convolution(scope.In("conv%d", i), x, width<<i, 3).Done()
			x = activation.Relu(graph.MaxPool(x).Window(2).Done())
		}
		return dense(scope.In("output"), flatten(x), outputs, outputGain)
	})
}

func single(body func(*model.Scope, *graph.Node) *graph.Node) Fn {
	return func(scope *model.Scope, _ any, inputs []*graph.Node) []*graph.Node {
		return []*graph.Node{body(scope.In(modelScope), inputs[0])}
	}
}

func flatten(x *graph.Node) *graph.Node { return graph.Reshape(x, x.Shape().Dimensions[0], -1) }

// A weight's initial variance is its layer's gain over its fan-in.
const (
	reluGain   = 2.0     // keeps the activations' scale through a ReLU (He et al., 2015)
	outputGain = 1.0 / 3 // starts near the loss of a uniform guess
)

// scaled draws weights of variance gain/fan-in, and starts biases at zero.
func scaled(scope *model.Scope, gain float64) *model.Scope {
	return scope.WithInitializer(func(g *graph.Graph, shape shapes.Shape) *graph.Node {
		if shape.Rank() < 2 {
			return graph.Zeros(g, shape)
		}
		fanIn := shape.Size() / shape.Dimensions[shape.Rank()-1]
		return graph.MulScalar(scope.RandomNormal(g, shape), math.Sqrt(gain/float64(fanIn)))
	})
}

func dense(scope *model.Scope, x *graph.Node, outputs int, gain float64) *graph.Node {
	return layers.NewDense(scaled(scope, gain), x, outputs).WithBias(true).CurrentScope().Done()
}

func convolution(scope *model.Scope, x *graph.Node, channels, kernel int) *layers.ConvBuilder {
	return layers.Convolution(scaled(scope, reluGain), x).CurrentScope().Channels(channels).KernelSize(kernel).PadSame()
}
