package models

import (
	"math"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/layers/norm"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/model/initializer"
)

const embeddingDeviation = 0.1

// Transformer is a causal, pre-norm transformer with learned positions. It maps integer tokens [batch, length] to the
// logits [batch, length, vocabulary] of each next token. heads must divide width.
func Transformer(vocabulary, width, depth, heads int) Fn {
	return single(func(scope *model.Scope, tokens *graph.Node) *graph.Node {
		embed := func(name string, indices *graph.Node, rows int) *graph.Node {
			table := scope.In("%s", name).WithInitializer(initializer.RandomNormalFn(scope, embeddingDeviation))
			return layers.Embedding(table, graph.InsertAxes(indices, -1), dtypes.Float32, rows, width)
		}
		positions := graph.Iota(tokens.Graph(), tokens.Shape(), 1)
		x := graph.Add(embed("tokens", tokens, vocabulary), embed("positions", positions, tokens.Shape().Dimensions[1]))
		// The residual stream keeps its scale however many branches add to it.
		branchGain := outputGain / float64(2*depth)
		for i := range depth {
			block := scope.In("block%d", i)
			y := causalAttention(block.In("attention"), layerNorm(block.In("attention_norm"), x), heads)
			x = graph.Add(x, dense(block.In("attention_output"), y, width, branchGain))
			y = activation.Relu(dense(block.In("hidden"), layerNorm(block.In("hidden_norm"), x), 4*width, 1))
			x = graph.Add(x, dense(block.In("hidden_output"), y, width, branchGain))
		}
		return dense(scope.In("output"), layerNorm(scope.In("output_norm"), x), vocabulary, outputGain)
	})
}

func layerNorm(scope *model.Scope, x *graph.Node) *graph.Node {
	return norm.LayerNorm(scope, x, -1).Epsilon(1e-5).Done()
}

func causalAttention(scope *model.Scope, x *graph.Node, heads int) *graph.Node {
	g, dims := x.Graph(), x.Shape().Dimensions
	batch, length, width := dims[0], dims[1], dims[2]
	project := func(name string) *graph.Node {
		y := layers.NewDense(scaled(scope.In("%s", name), outputGain), x, width).WithBias(false).CurrentScope().Done()
		return graph.Transpose(graph.Reshape(y, batch, length, heads, width/heads), 1, 2)
	}
	query := graph.MulScalar(project("query"), 1/math.Sqrt(float64(width/heads)))
	scores := graph.Einsum("bhqd,bhkd->bhqk", query, project("key"))

	square := shapes.Make(dtypes.Int32, 1, 1, length, length)
	future := graph.ConvertDType(graph.GreaterThan(graph.Iota(g, square, 3), graph.Iota(g, square, 2)), x.DType())
	weights := graph.Softmax(graph.Add(scores, graph.MulScalar(future, -1e9)), -1)
	mixed := graph.Einsum("bhqk,bhkd->bhqd", weights, project("value"))
	return graph.Reshape(graph.Transpose(mixed, 1, 2), batch, length, width)
}
