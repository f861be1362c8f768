// This program trains a small network on Fashion-MNIST with gomlx. The folders gomlx-before and gomlx-after hold it
// without and with estune.
package main

import (
	"fmt"
	"log"

	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/dataset"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/adapters/gomlx/data"
)

var backend = gobackend.GetBackend()

func network(scope *model.Scope, images *graph.Node) *graph.Node {
	pixels := graph.Reshape(images, images.Shape().Dim(0), -1)
	hidden := activation.Relu(layers.NewDense(scope.In("hidden"), pixels, 64).WithBias(true).Done())
	return layers.NewDense(scope.In("output"), hidden, 10).WithBias(true).Done()
}

func inMemory(name string, samples data.Samples) (*dataset.InMemoryDataset, error) {
	all := make([]int, samples.Len())
	for i := range all {
		all[i] = i
	}
	batch := samples.Batch(all, nil)
	return dataset.InMemoryFromData(backend, name, []any{batch.Inputs[0]}, []any{batch.Labels[0]})
}

func run(steps int) (accuracy float32, err error) {
	set, err := data.FashionSample()
	if err != nil {
		return 0, err
	}
	trainData, err := inMemory("train", set.Train)
	if err != nil {
		return 0, err
	}
	testData, err := inMemory("test", set.Test)
	if err != nil {
		return 0, err
	}
	trainData.Shuffle().BatchSize(64, true).Infinite(true)

	store, opt := model.NewStore(), optimizer.Adam().Done()
	lossFn, metrics := loss.SparseCategoricalCrossEntropyLogits, []metric.Interface{metric.NewSparseCategoricalAccuracy("Accuracy", "acc")}
	trainer := train.NewTrainer(backend, store, network, lossFn, opt, nil, metrics)
	loop := train.NewLoop(trainer)
	if _, err := loop.RunSteps(trainData, steps); err != nil {
		return 0, err
	}

	results, err := trainer.Eval(testData.BatchSize(500, false))
	if err != nil {
		return 0, err
	}
	return results[1].Value().(float32), nil
}

func main() {
	accuracy, err := run(1000)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("test accuracy: %.1f%%\n", 100*accuracy)
}
