package bench

import (
	"fmt"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/nn"

	"github.com/estune/estune/adapters/gomlx/models"
)

// layer is one step of a network. Networks are data, so that the peers can be run on the very same ones in PyTorch.
type layer struct {
	Kind string `json:"kind"`
	// Size is the layer's output width.
	Size int `json:"size,omitzero"`
	// Rows is an embedding's vocabulary.
	Rows int `json:"rows,omitzero"`
	// Inner is the branch that a residual layer adds to its input.
	Inner []layer `json:"inner,omitempty"`
}

var (
	relu      = layer{Kind: "relu"}
	tanh      = layer{Kind: "tanh"}
	flatten   = layer{Kind: "flatten"}
	layerNorm = layer{Kind: "layer_norm"}
	batchNorm = layer{Kind: "batch_norm"}
	positions = layer{Kind: "positions"}
	// attention is causal and has one head.
	attention = layer{Kind: "attention"}
	// pairProduct is the inner product of a sample's two embeddings.
	pairProduct = layer{Kind: "pair_product"}
)

func dense(size int) layer           { return layer{Kind: "dense", Size: size} }
func embedding(rows, size int) layer { return layer{Kind: "embedding", Rows: rows, Size: size} }
func residual(inner ...layer) layer  { return layer{Kind: "residual", Inner: inner} }

// conv is 3×3 with stride 2.
func conv(size int) layer { return layer{Kind: "conv", Size: size} }

func transformer(vocabulary, width, depth int) []layer {
	net := []layer{embedding(vocabulary, width), positions}
	for range depth {
		net = append(net,
			residual(layerNorm, attention, dense(width)),
			residual(layerNorm, dense(2*width), relu, dense(width)))
	}
	return append(net, layerNorm, dense(vocabulary))
}

const networkScope = "net"

// network builds layers in a graph. Its weights depend on the seed and their own path alone.
type network struct {
	layers []layer
	seed   uint64
}

func (n network) forward(scope *model.Scope, x *graph.Node) *graph.Node {
	return n.sequence(scope.In(networkScope), n.layers, x)
}

func (n network) sequence(scope *model.Scope, layers []layer, x *graph.Node) *graph.Node {
	for i, l := range layers {
		x = n.apply(scope.In("%d", i), l, x)
	}
	return x
}

func (n network) apply(scope *model.Scope, l layer, x *graph.Node) *graph.Node {
	dims := x.Shape().Dimensions
	width := dims[len(dims)-1]
	weight := func(name string, mean, spread float64, dims ...int) *graph.Node {
		return n.variable(scope, name, mean, spread, dims).NodeValue(x)
	}
	project := func(name string, size int) *graph.Node {
		flat := graph.Dot(graph.Reshape(x, -1, width), weight(name, 0, fanInSpread(width), width, size)).Product()
		return graph.Reshape(flat, append(slices.Clone(dims[:len(dims)-1]), size)...)
	}
	addBias := func(y *graph.Node) *graph.Node {
		return graph.Add(y, graph.ExpandLeftToRank(weight("bias", 0, 0, l.Size), y.Rank()))
	}
	switch l.Kind {
	case "dense":
		return addBias(project("weights", l.Size))
	case "conv":
		kernel := weight("weights", 0, fanInSpread(9*width), 3, 3, width, l.Size)
		return addBias(graph.Convolve(x, kernel).Strides(2).PaddingPerDim([][2]int{{1, 1}, {1, 1}}).Done())
	case "embedding":
		// The table is stored flat: on the go backend a scatter's result can lose its shape, and plain SGD keeps it.
		table := graph.Reshape(weight("weights", 0, fanInSpread(l.Size), l.Rows*l.Size), l.Rows, l.Size)
		return graph.Gather(table, graph.ExpandAxes(graph.ConvertDType(x, dtypes.Int32), -1))
	case "positions":
		return graph.Add(x, graph.ExpandAxes(weight("weights", 0, fanInSpread(width), dims[1], width), 0))
	case "attention":
		return attend(project("query", width), project("key", width), project("value", width))
	case "layer_norm":
		return nn.LayerNorm(x, []int{x.Rank() - 1}, 1e-5, weight("scale", 1, 0, width), weight("bias", 0, 0, width), nil)
	case "batch_norm":
		return models.BatchNorm(scope, x)
	case "residual":
		return graph.Add(x, n.sequence(scope, l.Inner, x))
	case "pair_product":
		first, second := graph.SliceAxis(x, 1, graph.AxisElem(0)), graph.SliceAxis(x, 1, graph.AxisElem(1))
		return graph.ReduceSum(graph.Mul(first, second), 2)
	case "flatten":
		return graph.Reshape(x, dims[0], -1)
	case "relu":
		return activation.Relu(x)
	case "tanh":
		return graph.Tanh(x)
	}
	panic(fmt.Errorf("unknown layer %q", l.Kind))
}

func attend(query, key, value *graph.Node) *graph.Node {
	length, width := query.Shape().Dim(1), query.Shape().Dim(2)
	future := make([]float32, length*length)
	for i := range future {
		if i%length > i/length {
			future[i] = -1e9
		}
	}
	scores := graph.MulScalar(graph.Einsum("bqd,bkd->bqk", query, key), fanInSpread(width))
	scores = graph.Add(scores, graph.ConstTensor(query.Graph(), tensors.FromFlatDataAndDimensions(future, 1, length, length)))
	return graph.Einsum("bqk,bkd->bqd", graph.Softmax(scores, 2), value)
}

func fanInSpread(fanIn int) float64 { return 1 / math.Sqrt(float64(fanIn)) }

func (n network) variable(scope *model.Scope, name string, mean, spread float64, dims []int) *model.Variable {
	if v := scope.GetVariable(name); v != nil {
		return v
	}
	path := fnv.New64a()
	fmt.Fprint(path, scope.Scope(), name)
	random := rand.New(rand.NewPCG(n.seed, path.Sum64()))
	values := make([]float32, product(dims))
	for i := range values {
		values[i] = float32(mean + spread*random.NormFloat64())
	}
	return scope.VariableWithValue(name, tensors.FromFlatDataAndDimensions(values, dims...))
}

func product(dims []int) int {
	size := 1
	for _, d := range dims {
		size *= d
	}
	return size
}
