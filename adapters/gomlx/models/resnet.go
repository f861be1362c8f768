package models

import (
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/model"
)

// ResNet18 is the CIFAR form of ResNet-18: a 3×3 stem without pooling, then four stages of two residual blocks with
// width, 2·width, 4·width and 8·width channels. The standard width is 64.
func ResNet18(classes, width int) Fn {
	return single(func(scope *model.Scope, x *graph.Node) *graph.Node {
		x = activation.Relu(normedConvolution(scope.In("stem"), x, width, 3, 1))
		for stage := range 4 {
			x = residualBlock(scope.In("stage%d_block0", stage), x, width<<stage, min(stage+1, 2))
			x = residualBlock(scope.In("stage%d_block1", stage), x, width<<stage, 1)
		}
		return dense(scope.In("output"), graph.ReduceMean(x, 1, 2), classes, outputGain)
	})
}

func residualBlock(scope *model.Scope, x *graph.Node, channels, stride int) *graph.Node {
	y := activation.Relu(normedConvolution(scope.In("first"), x, channels, 3, stride))
	y = normedConvolution(scope.In("second"), y, channels, 3, 1)
	if stride != 1 {
		x = normedConvolution(scope.In("shortcut"), x, channels, 1, stride)
	}
	return activation.Relu(graph.Add(x, y))
}

func normedConvolution(scope *model.Scope, x *graph.Node, channels, kernel, stride int) *graph.Node {
	return BatchNorm(scope.In("norm"), convolution(scope, x, channels, kernel).Strides(stride).UseBias(false).Done())
}
