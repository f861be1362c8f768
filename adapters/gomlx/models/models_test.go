package models

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"

	"github.com/estune/estune/adapters/gomlx/backend"
)

func openBackend(t *testing.T) compute.Backend {
	b, err := backend.Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(b.Finalize)
	return b
}

func normals(seed uint64, n int) []float32 {
	rng, values := rand.New(rand.NewPCG(seed, 0)), make([]float32, n)
	for i := range values {
		values[i] = float32(rng.NormFloat64())
	}
	return values
}

func forward(b compute.Backend, store *model.Store, fn Fn) *model.Exec {
	return model.MustNewExec(b, store, func(scope *model.Scope, x *graph.Node) *graph.Node {
		scope.SetTraining(x.Graph(), true)
		return fn(scope, nil, []*graph.Node{x})[0]
	})
}

func TestParameterCounts(t *testing.T) {
	b := openBackend(t)
	grey, colour := shapes.Make(dtypes.Float32, 2, 28, 28, 1), shapes.Make(dtypes.Float32, 2, 32, 32, 3)
	for name, c := range map[string]struct {
		fn    Fn
		input shapes.Shape
		want  int
	}{
		"linear":   {Linear(10), grey, 785 * 10},
		"mlp":      {MLP(10, 256), grey, 785*256 + 257*10},
		"cnn":      {CNN(10, 8), grey, 10*8 + 73*16 + (7*7*16+1)*10},
		"resnet18": {ResNet18(100, 64), colour, 11_220_132},
	} {
		store := NewStore(1)
		if _, err := forward(b, store, c.fn).Compile(c.input); err != nil {
			t.Fatal(name, err)
		}
		if got := Parameters(store); got != c.want {
			t.Errorf("%s has %d parameters, want %d", name, got, c.want)
		}
	}
}

func TestSeedDecidesTheWeightsAndLogitsStartSmall(t *testing.T) {
	b := openBackend(t)
	pictures := tensors.FromFlatDataAndDimensions(normals(1, 4*16*16*3), 4, 16, 16, 3)
	tokens := tensors.FromValue([][]int32{{1, 2, 3, 4}, {4, 0, 0, 2}})
	for name, fn := range map[string]Fn{
		"mlp": MLP(10, 32, 32), "cnn": CNN(10, 4), "resnet18": ResNet18(10, 4), "transformer": Transformer(10, 16, 2, 2),
	} {
		input := pictures
		if name == "transformer" {
			input = tokens
		}
		logits := func(seed int64) []float32 {
			return tensors.MustCopyFlatData[float32](forward(b, NewStore(seed), fn).MustCall1(input))
		}
		first := logits(1)
		if !slices.Equal(first, logits(1)) || slices.Equal(first, logits(2)) {
			t.Errorf("%s: the logits do not follow from the seed alone", name)
		}
		var square float64
		for _, x := range first {
			square += float64(x*x) / float64(len(first))
		}
		if rms := math.Sqrt(square); !(rms > 0.1 && rms < 2) {
			t.Errorf("%s: the first logits have the size %g", name, rms)
		}
	}
}

func TestTransformerIsCausal(t *testing.T) {
	const vocabulary = 5
	exec := forward(openBackend(t), NewStore(1), Transformer(vocabulary, 16, 2, 2))
	before := tensors.MustCopyFlatData[float32](exec.MustCall1([][]int32{{1, 2, 3, 4}}))
	after := tensors.MustCopyFlatData[float32](exec.MustCall1([][]int32{{1, 2, 0, 4}}))
	if !slices.Equal(before[:2*vocabulary], after[:2*vocabulary]) {
		t.Error("a later token changed earlier logits")
	}
	if slices.Equal(before[3*vocabulary:], after[3*vocabulary:]) {
		t.Error("an earlier token did not reach later logits")
	}
}
