package models

import (
	"math"
	"slices"
	"testing"

	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
)

const testChannels = 3

func widen(values []float32) []float64 {
	wide := make([]float64, len(values))
	for i, x := range values {
		wide[i] = float64(x)
	}
	return wide
}

// referenceLoss is Σ weight·tanh(batch norm of x), in plain float64.
func referenceLoss(x, gain, offset, weight []float64) (loss float64) {
	count := float64(len(x) / testChannels)
	for c := range testChannels {
		var mean, variance float64
		for i := c; i < len(x); i += testChannels {
			mean += x[i] / count
		}
		for i := c; i < len(x); i += testChannels {
			variance += (x[i] - mean) * (x[i] - mean) / count
		}
		for i := c; i < len(x); i += testChannels {
			loss += weight[i] * math.Tanh(gain[c]*(x[i]-mean)/math.Sqrt(variance+1e-5)+offset[c])
		}
	}
	return loss
}

func TestBatchNormGradientsMatchFloat64Differences(t *testing.T) {
	dims := []int{4, 3, 2, testChannels}
	x, weight := normals(1, 72), normals(2, 72)
	for i := range x {
		x[i] = 2*x[i] + 3
	}
	gain, offset := []float32{0.5, -1.5, 1}, []float32{0.2, 0, -0.7}
	store := NewStore(1)
	gainVar, offsetVar := store.VariableWithValue("/gain", gain), store.VariableWithValue("/offset", offset)
	gradients := model.MustCallOnceN(openBackend(t), store, func(scope *model.Scope, x, weight *graph.Node) []*graph.Node {
		scope.SetTraining(x.Graph(), true)
		loss := graph.ReduceAllSum(graph.Mul(weight, graph.Tanh(BatchNorm(scope, x))))
		return autodiff.Gradient(loss, x, gainVar.NodeValue(x), offsetVar.NodeValue(x))
	}, tensors.FromFlatDataAndDimensions(x, dims...), tensors.FromFlatDataAndDimensions(weight, dims...))

	at := [][]float64{widen(x), widen(gain), widen(offset)}
	for k, name := range []string{"x", "gain", "offset"} {
		for i, got := range tensors.MustCopyFlatData[float32](gradients[k]) {
			const h = 1e-6
			lossAt := func(shift float64) float64 {
				moved := slices.Clone(at)
				moved[k] = slices.Clone(at[k])
				moved[k][i] += shift
				return referenceLoss(moved[0], moved[1], moved[2], widen(weight))
			}
			if want := (lossAt(h) - lossAt(-h)) / (2 * h); !(math.Abs(float64(got)-want) < 1e-5) {
				t.Errorf("∂/∂%s[%d] = %g, want %g", name, i, got, want)
			}
		}
	}
}

func TestBatchNormEvaluatesWithRunningStatistics(t *testing.T) {
	b, store := openBackend(t), NewStore(1)
	apply := func(training bool, x [][]float32) []float32 {
		return tensors.MustCopyFlatData[float32](model.MustCallOnce(b, store, func(scope *model.Scope, x *graph.Node) *graph.Node {
			scope.SetTraining(x.Graph(), training)
			return BatchNorm(scope, x)
		}, x))
	}
	apply(true, [][]float32{{1}, {5}}) // mean 3, unbiased variance 8
	want := (2 - 0.3) / math.Sqrt(0.9+0.8+1e-5)
	for range 2 {
		if got := apply(false, [][]float32{{2}})[0]; !(math.Abs(float64(got)-want) < 1e-5) {
			t.Errorf("got %g, want %g", got, want)
		}
	}
}
