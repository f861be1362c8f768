package models

import (
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/model/initializer"
)

const (
	batchNormEpsilon = 1e-5
	batchNormUpdate  = 0.1 // a batch's share of the running statistics
)

// BatchNorm normalises each channel of x (its last axis) over all the other axes, with PyTorch's conventions. In
// training it uses the batch's statistics and updates the running ones, which it uses otherwise.
//
// It is built from primitives because gomlx's norm.BatchNorm has no correct gradient on the go backend.
func BatchNorm(scope *model.Scope, x *graph.Node) *graph.Node {
	g, dims := x.Graph(), x.Shape().Dimensions
	channels := dims[len(dims)-1]
	variable := func(name string, initial model.VariableInitializer) *model.Variable {
		return scope.WithInitializer(initial).VariableWithShape(name, shapes.Make(x.DType(), channels))
	}
	gain, offset := variable("gain", initializer.One), variable("offset", initializer.Zero)
	runningMean := variable("mean", initializer.Zero).SetTrainable(false)
	runningVariance := variable("variance", initializer.One).SetTrainable(false)

	x = graph.Reshape(x, dims[0], -1, channels)
	spread := func(perChannel *graph.Node) *graph.Node { return graph.Reshape(perChannel, 1, 1, channels) }
	var centred, variance *graph.Node
	if scope.IsTraining(g) {
		mean := channelMean(x)
		centred = graph.Sub(x, spread(mean))
		variance = channelMean(graph.Square(centred))
		count := float64(x.Shape().Size() / channels)
		track(runningMean, mean)
		track(runningVariance, graph.MulScalar(variance, count/max(count-1, 1)))
	} else {
		centred, variance = graph.Sub(x, spread(runningMean.NodeValue(g))), runningVariance.NodeValue(g)
	}
	scale := graph.Mul(gain.NodeValue(g), graph.Rsqrt(graph.AddScalar(variance, batchNormEpsilon)))
	return graph.Reshape(graph.Add(graph.Mul(centred, spread(scale)), spread(offset.NodeValue(g))), dims...)
}

// channelMean averages in two stages, because one long float32 sum drifts on the go backend.
func channelMean(x *graph.Node) *graph.Node { return graph.ReduceMean(graph.ReduceMean(x, 1), 0) }

func track(running *model.Variable, batch *graph.Node) {
	old := running.NodeValue(batch.Graph())
	running.SetNodeValue(graph.Add(old, graph.MulScalar(graph.Sub(graph.StopGradient(batch), old), batchNormUpdate)))
}
