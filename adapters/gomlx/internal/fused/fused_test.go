package fused

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"pgregory.net/rapid"
)

var backend = gobackend.GetBackend()

// newGraph has three parameters of the given dimensions, and a scalar one.
func newGraph(dimensions ...int) (g *graph.Graph, parameters []*graph.Node) {
	g = graph.NewGraph(backend, "test")
	for i, dimensions := range [][]int{dimensions, dimensions, dimensions, nil} {
		parameters = append(parameters, graph.Parameter(g, fmt.Sprint("p", i), shapes.Make(dtypes.Float32, dimensions...)))
	}
	return g, parameters
}

// run returns the parameters' tensors and then the others, before and after.
func run(t rapid.TB, parameters []*graph.Node, outputs []Output) (before, after [][]float32) {
	program, err := New(outputs)
	if err != nil {
		t.Fatal(err)
	}
	for _, output := range outputs {
		if output.Tensor >= len(parameters) {
			parameters = append(slices.Clip(parameters), output.Node)
		}
	}
	var flats []any
	random := rand.New(rand.NewPCG(1, 2))
	for _, node := range parameters {
		flat := make([]float32, node.Shape().Size())
		for i := range flat {
			flat[i] = float32(random.NormFloat64())
		}
		before, after, flats = append(before, slices.Clone(flat)), append(after, flat), append(flats, flat)
	}
	program.Run(flats)
	return before, after
}

func TestArithmeticInPlaceIsTheBackendsBitForBit(t *testing.T) {
	positive := func(x *graph.Node) *graph.Node { return graph.AddScalar(graph.Abs(x), 0.5) }
	operations := []func(a, b *graph.Node) *graph.Node{
		graph.Add, graph.Sub, graph.Mul, graph.Max, graph.Min,
		func(a, b *graph.Node) *graph.Node { return graph.Div(a, positive(b)) },
		func(a, _ *graph.Node) *graph.Node { return graph.Neg(graph.Sqrt(graph.Abs(a))) },
	}
	rapid.Check(t, func(t *rapid.T) {
		dimensions := rapid.SampledFrom([][]int{{1}, {7}, {blockSize}, {3, blockSize - 1}, {2, jobSize/2 + 9}}).Draw(t, "dimensions")
		g, parameters := newGraph(dimensions...)
		defer g.Finalize()
		power := graph.Pow(positive(parameters[3]), graph.ConvertDType(graph.OnePlus(graph.Const(g, int64(2))), dtypes.Float32))
		nodes := append(slices.Clone(parameters), power)
		pick := func(from int) *graph.Node { return nodes[rapid.IntRange(from, len(nodes)-1).Draw(t, "node")] }
		for range rapid.IntRange(1, 12).Draw(t, "operations") {
			nodes = append(nodes, rapid.SampledFrom(operations).Draw(t, "operation")(pick(0), pick(0)))
		}
		full := func() *graph.Node {
			node := pick(5)
			if node.IsScalar() {
				return graph.BroadcastToDims(node, dimensions...)
			}
			return graph.Identity(node)
		}
		outputs := []Output{{full(), 0}, {full(), 2}, {graph.Identity(power), 3}, {full(), 4}}
		before, after := run(t, parameters, outputs)

		var inputs []any
		for i, parameter := range parameters {
			inputs = append(inputs, tensors.FromFlatDataAndDimensions(before[i], parameter.Shape().Dimensions...))
		}
		if err := g.Compile(outputs[0].Node, outputs[1].Node, outputs[2].Node, outputs[3].Node); err != nil {
			t.Fatal(err)
		}
		results := g.Run(inputs...)
		same := func(a, b float32) bool { return a == b || math.IsNaN(float64(a)) && math.IsNaN(float64(b)) }
		for i, output := range outputs {
			if !slices.EqualFunc(after[output.Tensor], tensors.MustCopyFlatData[float32](results[i]), same) {
				t.Errorf("the tensor %d differs", output.Tensor)
			}
		}
		if !slices.Equal(after[1], before[1]) {
			t.Errorf("a tensor that is only read has changed")
		}
	})
}

func TestSumsAndThinCopiesAreTheSameOnAnyNumberOfCores(t *testing.T) {
	const stride = 7
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, rows := range []int{1, 11, 2 * workerSize / 100} {
		var alone []float32
		for _, cores := range []int{1, 3} {
			runtime.GOMAXPROCS(cores)
			_, p := newGraph(rows, 101)
			squares := graph.Square(graph.Sub(p[0], p[1]))
			thin := graph.Slice(graph.Slice(graph.Reshape(squares, -1), graph.AxisRange(2)), graph.AxisRange(1).Stride(stride))
			sums := graph.Stack([]*graph.Node{graph.ReduceSum(graph.ReduceSum(squares, 1)), graph.Mul(graph.ReduceAllSum(thin), p[3])}, 0)
			before, after := run(t, p, []Output{{graph.Concatenate([]*graph.Node{sums, thin}, 0), 4}})

			want := []float64{0, 0}
			for i, x := range before[0] {
				square := math.Pow(float64(x)-float64(before[1][i]), 2)
				if want[0] += square; i%stride == 3 {
					want[1] += square * float64(before[3][0])
					want = append(want, square)
				}
			}
			if !slices.EqualFunc(after[4], want, func(got float32, want float64) bool { return math.Abs(float64(got)-want) <= 1e-6*math.Abs(want) }) {
				t.Errorf("%d rows give %v, want %v", rows, after[4][:4], want[:4])
			}
			if cores == 1 {
				alone = after[4]
			} else if !slices.Equal(after[4], alone) {
				t.Errorf("%d rows give other numbers on %d cores", rows, cores)
			}
		}
	}
}

func TestWhatCannotBeFusedIsRefused(t *testing.T) {
	g, p := newGraph(4, 4)
	for _, c := range []struct {
		reason  string
		outputs []Output
	}{
		{"this Tanh", []Output{{graph.Tanh(p[0]), 0}}},
		{"this ReduceSum", []Output{{graph.ReduceSum(p[0], 0), 4}}},
		{"this Slice", []Output{{graph.Slice(p[0], graph.AxisRange(1)), 4}}},
		{"this Add", []Output{{graph.Add(p[0], graph.Parameter(g, "row", shapes.Make(dtypes.Float32, 1, 4))), 0}}},
		{"16 values of Float32", []Output{{graph.Pow(p[0], p[1]), 0}}},
		{"16 values of Float64", []Output{{graph.ConvertDType(p[0], dtypes.Float64), 4}}},
		{"1 values of Int64", []Output{{graph.ConvertDType(p[3], dtypes.Int64), 4}}},
		{"depends on a sum", []Output{{graph.Div(p[0], graph.ReduceAllSum(p[0])), 0}}},
		{"broadcast scalar", []Output{{graph.ReduceAllSum(graph.BroadcastToDims(p[3], 4)), 4}}},
		{"copied and written over", []Output{{p[1], 0}, {p[0], 1}}},
		{"at other places", []Output{{p[1], 0}, {graph.Slice(graph.Reshape(p[0], -1), graph.AxisRange(1)), 4}}},
	} {
		if _, err := New(c.outputs); err == nil || !strings.Contains(err.Error(), c.reason) {
			t.Errorf("got the error %v, want one with %q", err, c.reason)
		}
	}
}
