package device

import (
	"iter"
	"slices"
	"strings"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/model"
)

// As converts x to the type of like.
func As(x, like *graph.Node) *graph.Node { return graph.ConvertDType(x, like.DType()) }

// Precise widens half precision, which cannot hold a sum of squares.
func Precise(x *graph.Node) *graph.Node {
	if x.DType() == dtypes.Float16 || x.DType() == dtypes.BFloat16 {
		return graph.ConvertDType(x, dtypes.Float32)
	}
	return x
}

// alike converts the nodes to float32, or to float64 if one of them is.
func alike(nodes []*graph.Node) []*graph.Node {
	dtype := dtypes.Float32
	if slices.ContainsFunc(nodes, func(x *graph.Node) bool { return x.DType() == dtypes.Float64 }) {
		dtype = dtypes.Float64
	}
	converted := make([]*graph.Node, len(nodes))
	for i, x := range nodes {
		converted[i] = graph.ConvertDType(x, dtype)
	}
	return converted
}

// Pack lays scalars and vectors end to end, so that they leave the device in one transfer.
func Pack(nodes ...*graph.Node) *graph.Node {
	nodes = alike(nodes)
	for i, x := range nodes {
		nodes[i] = graph.Reshape(x, -1)
	}
	return graph.Concatenate(nodes, 0)
}

// Sum adds up scalars.
func Sum(g *graph.Graph, terms []*graph.Node) *graph.Node {
	if len(terms) == 0 {
		return graph.ScalarZero(g, dtypes.Float32)
	}
	terms = alike(terms)
	for _, term := range terms[1:] {
		terms[0] = graph.Add(terms[0], term)
	}
	return terms[0]
}

// Dot is the inner product.
func Dot(a, b *graph.Node) *graph.Node { return Total(graph.Mul(a, b)) }

// Total sums one axis at a time, as a long float32 sum drifts on the go backend.
func Total(x *graph.Node) *graph.Node {
	if on := x.Graph().Backend(); !IsGo(on) && on.HasSharedBuffers() && !CanFuse(on, x.DType()) && x.Rank() > 1 && x.Shape().Size() > 0 {
		// On a CPU, XLA sums one value at a time, and a matrix product is up to 15 times as fast.
		rows := graph.Reshape(x, -1, x.Shape().Dim(-1))
		x = graph.Einsum("ij,j->i", rows, graph.Ones(x.Graph(), shapes.Make(x.DType(), rows.Shape().Dim(-1))))
	}
	for x.Rank() > 0 {
		x = graph.ReduceSum(x, -1)
	}
	return x
}

// Changed yields the variables that g has changed so far, each with the value that it came in with.
func Changed(g *graph.Graph) iter.Seq2[*model.Variable, *graph.Node] {
	return func(yield func(*model.Variable, *graph.Node) bool) {
		variablesOf(g)(func(v *model.Variable, parameter *graph.Node) bool {
			return !v.ChangedInGraph(g) || yield(v, parameter)
		})
	}
}

// variablesOf yields the variables that g has used so far, each with its parameter.
func variablesOf(g *graph.Graph) iter.Seq2[*model.Variable, *graph.Node] {
	return func(yield func(*model.Variable, *graph.Node) bool) {
		for handle := range g.NumParameters() {
			parameter := g.GetParameterByHandle(graph.ParameterHandle(handle))
			name := parameter.GetParameterName()
			if !strings.HasPrefix(name, "/") {
				continue
			}
			if v := model.GetStore(g).GetVariable(name); v != nil && !yield(v, parameter) {
				return
			}
		}
	}
}

// DependsOn reports whether x is computed from source.
func DependsOn(x, source *graph.Node) bool {
	seen := map[graph.NodeId]bool{}
	var reaches func(*graph.Node) bool
	reaches = func(node *graph.Node) bool {
		if seen[node.Id()] {
			return false
		}
		seen[node.Id()] = true
		return node.Id() == source.Id() || slices.ContainsFunc(node.Inputs(), reaches)
	}
	return reaches(x)
}
