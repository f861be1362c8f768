package gomlx_test

import (
	"math/rand/v2"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/layers/fnn"
	"github.com/gomlx/gomlx/ml/layers/lstm"
	"github.com/gomlx/gomlx/ml/layers/regularizer"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	estune "github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/pkg/chain"
)

func TestEveryMeasurementLeavesRealModelsBitForBit(t *testing.T) {
	const size, classes = 12, 4
	flat := func(body func(*model.Scope, *graph.Node) *graph.Node) models.Fn {
		return func(scope *model.Scope, _ any, inputs []*graph.Node) []*graph.Node {
			return []*graph.Node{body(scope, graph.Reshape(inputs[0], size, -1))}
		}
	}
	batch := func(step int) train.Batch {
		random, pixels, labels := rand.New(rand.NewPCG(uint64(step), 0)), make([]float32, size*64), make([]int32, size)
		for i := range pixels {
			pixels[i], labels[i/64] = random.Float32(), random.Int32N(classes)
		}
		return train.Batch{
			Inputs: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(pixels, size, 8, 8, 1)},
			Labels: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(labels, size, 1)},
		}
	}
	for name, c := range map[string]struct {
		model     models.Fn
		perSample bool
	}{
		"cnn":    {models.CNN(classes, 4), true},
		"resnet": {models.ResNet18(classes, 2), false},
		"transformer": {flat(func(scope *model.Scope, x *graph.Node) *graph.Node {
			tokens := graph.ConvertDType(graph.MulScalar(x, classes), dtypes.Int32)
			return graph.ReduceMean(models.Transformer(classes, 8, 1, 2)(scope, nil, []*graph.Node{tokens})[0], 1)
		}), true},
		"fnn": {flat(func(scope *model.Scope, x *graph.Node) *graph.Node {
			return fnn.New(scope, x, classes).NumHiddenLayers(2, 8).Activation(activation.TypeSwish).Residual(true).
				Normalization("layer").Dropout(0.1).Regularizer(regularizer.L1(1e-3)).Done()
		}), true},
		"lstm": {flat(func(scope *model.Scope, x *graph.Node) *graph.Node {
			_, last, _ := lstm.New(scope, graph.Reshape(x, size, 4, 16), 5).Done()
			return layers.NewDense(scope, graph.Reshape(last, size, -1), classes).WithBias(true).Done()
		}), true},
	} {
		t.Run(name, func(t *testing.T) {
			lossFn := loss.SparseCategoricalCrossEntropyLogits
			plain := train.NewTrainer(backend, models.NewStore(1), c.model, lossFn, optimizer.Adam().Done(), nil, nil)
			options, seen := recorded(t, asking(allSums|chain.MeasureNoise|chain.MeasureSampleGrads))
			watched := estune.NewTrainer(backend, models.NewStore(1), c.model, lossFn, optimizer.Adam().Done(), nil, nil, options)
			for i := range 3 {
				for _, trainer := range []stepper{plain, watched} {
					_, err := trainer.TrainStep(batch(i))
					check(t, err)
				}
			}
			wantSameVariables(t, watched.Store(), plain.Store(), "/metrics")
			if perSample := seen.noise[2].Parts == size; perSample != c.perSample || !seen.noise[2].IsKnown() {
				t.Errorf("the noise sample is %+v, and the events %v", seen.noise[2], seen.events)
			}
			if c.perSample {
				mean := make([]float64, len(seen.sampleGrads[2][0]))
				for _, g := range seen.sampleGrads[2] {
					mean = combine(mean, 1.0/size, g)
				}
				near(t, "the norm of the samples' mean", inner(mean, mean), seen.seen[2].GradNormSq, 1e-5)
			}
		})
	}
}
