package persample_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/autodiff"
	. "github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/core/tensors/images"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/layers/attention"
	"github.com/gomlx/gomlx/ml/layers/norm"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/nn"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"

	chosen "github.com/estune/estune/adapters/gomlx/backend"
	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/adapters/gomlx/persample"
)

const (
	samples = 6
	classes = 5
)

var backend = func() compute.Backend {
	b, err := chosen.Open()
	if err != nil {
		panic(err)
	}
	return b
}()

type modelFn = func(*model.Scope, *Node) *Node

type problem struct {
	name string
	// shape is that of one sample. It is of tokens if it is negative.
	shape []int
	model modelFn
}

func builtin(fn models.Fn) modelFn {
	return func(s *model.Scope, x *Node) *Node { return fn(s, nil, []*Node{x})[0] }
}

func weight(s *model.Scope, name string, dims ...int) *model.Variable {
	return s.WithInitializer(func(g *Graph, shape shapes.Shape) *Node { return MulScalar(s.RandomNormal(g, shape), 0.4) }).
		VariableWithShape(name, shapes.Make(dtypes.Float32, dims...))
}

func head(s *model.Scope, x *Node) *Node {
	return layers.NewDense(s.In("head"), Reshape(x, x.Shape().Dimensions[0], -1), classes).WithBias(true).Done()
}

func convolving(configure func(*layers.ConvBuilder) *layers.ConvBuilder) modelFn {
	return func(s *model.Scope, x *Node) *Node {
		return head(s, Tanh(configure(layers.Convolution(s, x).Channels(6).KernelSize(3)).Done()))
	}
}

func fusedWith(kind activation.Type) modelFn {
	return func(s *model.Scope, x *Node) *Node {
		return head(s, nn.Dense(x, weight(s, "w", 4, 7).NodeValue(x), weight(s, "b", 4).NodeValue(x), compute.DenseLayoutOutputsInput, kind))
	}
}

var separable = []problem{
	{"mlp", []int{7}, builtin(models.MLP(classes, 8, samples))},
	{"relu", []int{7}, fusedWith(activation.TypeRelu)},
	{"tanh", []int{3, 7}, fusedWith(activation.TypeTanh)},
	{"sigmoid", []int{7}, fusedWith(activation.TypeSigmoid)},
	{"leaky relu", []int{7}, fusedWith(activation.TypeLeakyRelu)},
	{"selu", []int{7}, fusedWith(activation.TypeSelu)},
	{"gelu", []int{7}, fusedWith(activation.TypeGelu)},
	{"cnn", []int{8, 8, 2}, builtin(models.CNN(classes, 3))},
	{"strided", []int{8, 7, 2}, convolving(func(c *layers.ConvBuilder) *layers.ConvBuilder { return c.Strides(2).PadSame() })},
	{"dilated", []int{9, 2}, convolving(func(c *layers.ConvBuilder) *layers.ConvBuilder { return c.Dilations(2) })},
	{"grouped", []int{5, 5, 4}, func(s *model.Scope, x *Node) *Node {
		return head(s, Tanh(Convolve(x, weight(s, "kernel", 3, 3, 2, 6).NodeValue(x)).ChannelGroupCount(2).Done()))
	}},
	{"channels first", []int{2, 5, 6}, convolving(func(c *layers.ConvBuilder) *layers.ConvBuilder { return c.ChannelsAxis(images.ChannelsFirst) })},
	{"wide", []int{3, 4, 16}, convolving(func(c *layers.ConvBuilder) *layers.ConvBuilder { return c })},
	{"transformer", []int{-samples}, builtin(models.Transformer(classes, 16, 1, 2))},
	{"attention", []int{4, 8}, func(s *model.Scope, x *Node) *Node {
		x = norm.RMSNorm(s, x).Done()
		return head(s, norm.LayerNorm(s, attention.MultiHeadAttention(s, x, x, x, 2, 4).Done(), -1).Done())
	}},
	{"used twice", []int{7}, func(s *model.Scope, x *Node) *Node {
		w := weight(s, "w", 7, 7).NodeValue(x)
		return head(s, MatMul(Tanh(MatMul(x, w)), Transpose(w, 0, 1)))
	}},
	{"tied embedding", []int{-4}, func(s *model.Scope, x *Node) *Node {
		table := weight(s, "table", classes, 8).NodeValue(x)
		positions := Slice(weight(s, "positions", 9, 8).NodeValue(x), AxisRange(1, 5))
		return Einsum("btd,vd->btv", Tanh(Add(Gather(table, InsertAxes(x, -1)), InsertAxes(positions, 0))), table)
	}},
	{"time-major", []int{3, 7}, func(s *model.Scope, x *Node) *Node {
		y := MatMul(Reshape(Transpose(x, 0, 1), -1, 7), weight(s, "w", 7, 4).NodeValue(x))
		return head(s, Transpose(Reshape(Tanh(y), 3, -1, 4), 0, 1))
	}},
	{"class token and temperature", []int{3, 4}, func(s *model.Scope, x *Node) *Node {
		token := BroadcastToDims(weight(s, "token", 1, 1, 4).NodeValue(x), x.Shape().Dimensions[0], 1, 4)
		return Div(head(s, Concatenate([]*Node{token, x}, 1)), Exp(weight(s, "temperature").NodeValue(x)))
	}},
	{"per-head and joined weights", []int{2, 3}, func(s *model.Scope, x *Node) *Node {
		w := Concatenate([]*Node{weight(s, "a", 2, 3, 2).NodeValue(x), weight(s, "b", 2, 3, 1).NodeValue(x)}, 2)
		return head(s, Einsum("hdk,bhd->bhk", w, Tanh(Einsum("bhd,hed->bhe", x, weight(s, "c", 2, 3, 3).NodeValue(x)))))
	}},
	{"regularised", []int{7}, func(s *model.Scope, x *Node) *Node {
		w := weight(s, "w", 7, classes).NodeValue(x)
		train.AddRegularizationLoss(MulScalar(ReduceAllSum(Square(w)), 0.3))
		return MatMul(x, w)
	}},
}

// inputs returns the rows from to end of the problem's one batch.
func (p problem) inputs(from, end int) *tensors.Tensor {
	random, shape := rand.New(rand.NewPCG(1, 2)), slices.Concat([]int{end - from}, p.shape)
	if length := -p.shape[0]; length > 0 {
		tokens := make([]int32, samples*length)
		for i := range tokens {
			tokens[i] = random.Int32N(classes)
		}
		return tensors.FromFlatDataAndDimensions(tokens[from*length:end*length], end-from, length)
	}
	size := shapes.Make(dtypes.Float32, p.shape...).Size()
	values := make([]float32, samples*size)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return tensors.FromFlatDataAndDimensions(values[from*size:end*size], shape...)
}

// evaluate builds the problem's loss on some rows, and runs what measure makes of it.
func (p problem) evaluate(t *testing.T, store *model.Store, measure func(total *Node, batch, weights []*Node) []*Node) func(from, end int) [][]float32 {
	exec := model.MustNewExec(backend, store, func(s *model.Scope, batch []*Node) []*Node {
		g := batch[0].Graph()
		s.SetTraining(g, true)
		logits := p.model(s, batch[0])
		shape := slices.Clone(logits.Shape().Dimensions)
		shape[len(shape)-1] = 1
		labels := BroadcastToDims(Reshape(batch[1], slices.Concat(shape[:1], slices.Repeat([]int{1}, len(shape)-1))...), shape...)
		train.AddMainLoss(loss.SparseCategoricalCrossEntropyLogits([]*Node{labels}, []*Node{logits}))
		var weights []*Node
		for v := range s.IterVariables() {
			if v.Trainable {
				weights = append(weights, v.NodeValue(g))
			}
		}
		return measure(train.TotalLoss(g), batch, weights)
	})
	return func(from, end int) (flat [][]float32) {
		results, err := exec.Call(p.inputs(from, end), []int32{0, 3, 1, 4, 2, 3}[from:end])
		if err != nil {
			t.Fatalf("%+v", err)
		}
		for _, result := range results {
			flat = append(flat, tensors.MustCopyFlatData[float32](result))
		}
		return flat
	}
}

func wantClose(t *testing.T, what string, got []float32, want []float64, scale float64) {
	t.Helper()
	for i := range want {
		if len(got) != len(want) || !(math.Abs(float64(got[i])-want[i]) <= 1e-5*scale) {
			t.Fatalf("%s: entry %d of %d is %g, want %g", what, i, len(got), got[i], want[i])
		}
	}
}

func TestAgainstBatchesOfOne(t *testing.T) {
	// Without fusion the go backend builds what other backends do.
	for _, fusion := range []string{"true", "false"} {
		for _, p := range separable {
			t.Run(p.name+"/fusion="+fusion, func(t *testing.T) {
				t.Setenv("GOMLX_FUSION", fusion)
				compare(t, p)
			})
		}
	}
}

func compare(t *testing.T, p problem) {
	store := models.NewStore(3)
	alone := p.evaluate(t, store, func(total *Node, _, weights []*Node) []*Node { return autodiff.Gradient(total, weights...) })
	var each [samples][][]float32
	norms := make([]float64, samples)
	for i := range each {
		each[i] = alone(i, i+1)
		for _, x := range slices.Concat(each[i]...) {
			norms[i] += float64(x) * float64(x)
		}
	}
	split := p.evaluate(t, store, func(total *Node, batch, weights []*Node) []*Node {
		s, err := persample.New(total, batch, weights)
		if err != nil {
			panic(err)
		}
		results, n := []*Node{s.NormsSq()}, batch[0].Shape().Dimensions[0]
		for k := range weights {
			results = append(results, s.Gradients(k, n), s.SecondMoment(k, n, persample.Entrywise), s.SecondMoment(k, n, persample.Summed))
		}
		return results
	})
	got := split(0, samples)
	for i, want := range norms {
		wantClose(t, "a norm", got[0][i:i+1], []float64{want}, want)
	}
	wantClose(t, "the norm in a batch of one", split(2, 3)[0], norms[2:3], norms[2])
	for k := range each[0] {
		var stack []float64
		moment, sum := make([]float64, len(each[0][k])), 0.0
		for i := range each {
			for j, x := range each[i][k] {
				stack = append(stack, float64(x))
				moment[j] += float64(x) * float64(x) / samples
				sum += float64(x) * float64(x) / samples
			}
		}
		// Some gradients, such as that of a key's bias, are nothing but rounding.
		scale := max(slices.Max(moment), 1e-3*norms[0])
		wantClose(t, "the gradients", got[1+3*k], stack, math.Sqrt(samples*scale))
		wantClose(t, "the second moment", got[2+3*k], moment, scale)
		wantClose(t, "the summed second moment", got[3+3*k], []float64{sum}, max(sum, scale))
	}
}

func TestRefusesWhatItCannotSplit(t *testing.T) {
	after := func(f modelFn) modelFn {
		return func(s *model.Scope, x *Node) *Node {
			return head(s, f(s, layers.NewDense(s, x, 4).WithBias(true).Done()))
		}
	}
	for reason, problems := range map[string][]problem{
		"samples meet": {
			{"batch norm", []int{7}, after(models.BatchNorm)},
			{"pairs", []int{7}, after(func(_ *model.Scope, x *Node) *Node { return Einsum("ad,bd->ab", x, x) })},
			{"batch maximum", []int{7}, after(func(_ *model.Scope, x *Node) *Node { return Div(x, ReduceAllMax(x)) })},
			{"spread of the batch", []int{7}, after(func(_ *model.Scope, x *Node) *Node {
				train.AddRegularizationLoss(Square(ReduceAllMean(x)))
				return x
			})},
		},
		"no per-sample rule": {
			{"reversed batch", []int{7}, after(func(_ *model.Scope, x *Node) *Node { return Add(x, Reverse(x, 0)) })},
			{"learnt threshold", []int{7}, after(func(s *model.Scope, x *Node) *Node { return Max(x, weight(s, "floor", 1, 4).NodeValue(x)) })},
		},
		"a part for each sample": {
			{"weight for each row", []int{7}, after(func(s *model.Scope, x *Node) *Node { return Add(x, weight(s, "rows", samples, 4).NodeValue(x)) })},
		},
	} {
		for _, p := range problems {
			t.Run(p.name, func(t *testing.T) {
				p.evaluate(t, models.NewStore(3), func(total *Node, batch, weights []*Node) []*Node {
					if _, err := persample.New(total, batch, weights); err == nil || !strings.Contains(err.Error(), reason) {
						t.Errorf("got the error %v, want one with %q", err, reason)
					}
					return []*Node{total}
				})(0, samples)
			})
		}
	}
}
