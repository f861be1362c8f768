package gomlx

import (
	"slices"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"

	"github.com/estune/estune/pkg/chain"
)

// The entries of sums, the one small vector that leaves the device in a step. Most are fields of chain.Observation.
const (
	batchLoss = iota
	ownRate
	gradNormSq
	metricGradNormSq
	distanceSq
	weightNormSq
	squaresSum
	curvature
	stepNormSq
	cross
	differenceSq
	numSums
)

// sums may go on with a sample of the weights, and then one of the gradient.
type sums []float64

// sumsWanted selects what is summed besides ‖g‖².
type sumsWanted struct{ metric, distance, weights, squares, probe bool }

func readSums(packed *tensors.Tensor) sums {
	result := float64s(packed)
	must(packed.FinalizeAll())
	return result
}

// withSample adds to the sums what the chain needs to measure an optimizer.
func (t *Trainer) withSample(packed *graph.Node, set *weightSet, gradients []*graph.Node) *graph.Node {
	if !t.rule.form.Measured || gradients == nil {
		return packed
	}
	g, places, offset := packed.Graph(), chain.SamplePlaces(int64(set.size())), 0
	var weights, grads []*graph.Node
	for i, w := range set.weights {
		var indices [][]int32
		for ; len(places) > 0 && int(places[0]) < offset+w.Shape().Size(); places = places[1:] {
			index, rest := make([]int32, w.Shape().Rank()), int(places[0])-offset
			for axis, length := range slices.Backward(w.Shape().Dimensions) {
				index[axis], rest = int32(rest%length), rest/length
			}
			indices = append(indices, index)
		}
		if offset += w.Shape().Size(); indices == nil {
			continue
		}
		pick := func(x *graph.Node) *graph.Node {
			if x.Rank() == 0 {
				return widen(graph.Reshape(x, 1), packed)
			}
			return widen(graph.Gather(x, graph.Const(g, indices)), packed)
		}
		weights, grads = append(weights, pick(w.NodeValue(g))), append(grads, pick(gradients[i]))
	}
	return graph.Concatenate(slices.Concat([]*graph.Node{packed}, weights, grads), 0)
}

// totals are sums in a graph.
type totals []*graph.Node

func newTotals(count int, like *graph.Node) totals {
	return slices.Repeat(totals{graph.ZerosLike(precise(like))}, count)
}

func (t totals) add(entry int, x *graph.Node) { t[entry] = graph.Add(t[entry], widen(x, t[entry])) }

// passSumsGraph makes the first entries, which the train.Trainer's graph yields on every step.
func passSumsGraph(loss, rate *graph.Node, gradients []*graph.Node) *graph.Node {
	widest := loss
	if rate.DType() == dtypes.Float64 {
		widest = rate
	}
	totals := newTotals(numSums, widest)
	totals.add(batchLoss, loss)
	totals.add(ownRate, rate)
	for _, gradient := range gradients {
		totals.add(gradNormSq, dot(precise(gradient), precise(gradient)))
	}
	return graph.Stack(totals, 0)
}

// takeSums reads the last result of the batch in flight. On the go backend ‖g‖² has a graph of its own, where a call
// costs little: inside the pass it would raise ResNet-18's peak memory by a fifth.
func (t *Trainer) takeSums() {
	b := &t.batch
	last := len(b.results) - 1
	b.results, b.sums = b.results[:last], readSums(b.results[last])
	if !isGo(t.programs.backend) {
		return
	}
	args := make([]any, len(b.pass.set.weights))
	for i := range args {
		args[i] = b.results[i]
	}
	norm := readSums(t.programs.run(programKey{name: "norm", set: b.pass.set}, args,
		func(_ *model.Scope, g *graph.Graph, gradients []*graph.Node) []*graph.Node {
			zero := graph.ScalarZero(g, gradients[0].DType())
			return []*graph.Node{t.withSample(passSumsGraph(zero, zero, gradients), b.pass.set, gradients)}
		})[0])
	b.sums = append(b.sums[:gradNormSq], norm[gradNormSq:]...)
}

func (t *Trainer) sum(set *weightSet, wanted sumsWanted) sums {
	if (wanted.distance || wanted.weights || wanted.probe) && !isGo(t.programs.backend) {
		// XLA takes longer to compile one more choice than to add these up for a whole run.
		wanted.distance, wanted.weights = true, wanted.weights || !wanted.probe
	}
	return readSums(t.programs.run(programKey{"measuring", set, wanted}, nil,
		func(scope *model.Scope, g *graph.Graph, _ []*graph.Node) []*graph.Node {
			return []*graph.Node{t.sumsGraph(scope.Store(), g, set, wanted)}
		})[0])
}

func (t *Trainer) sumsGraph(store *model.Store, g *graph.Graph, set *weightSet, wanted sumsWanted) *graph.Node {
	rate := store.GetVariable(ownRatePath).SetTrainable(false).NodeValue(g)
	totals := newTotals(numSums, rate)
	add := totals.add
	add(ownRate, rate)
	var gradients []*graph.Node
	for _, w := range set.weights {
		gradients = append(gradients, w.node(gradient, g))
		kept := func(s slot) *graph.Node { return precise(w.node(s, g)) }
		x, grad := precise(w.NodeValue(g)), kept(gradient)
		// Gradients are measured over the preconditioner, and distances times it.
		over := func(v *graph.Node) *graph.Node { return v }
		times := over
		add(gradNormSq, dot(grad, grad))
		if wanted.metric {
			p := t.rule.adam.preconditioner(store, w.Variable, grad, rate.DType())
			over = func(v *graph.Node) *graph.Node { return graph.Div(v, p) }
			times = func(v *graph.Node) *graph.Node { return graph.Mul(v, p) }
			add(metricGradNormSq, dot(grad, over(grad)))
		}
		if wanted.distance {
			moved := graph.Sub(x, kept(origin))
			add(distanceSq, dot(moved, times(moved)))
		}
		if wanted.weights {
			add(weightNormSq, dot(x, times(x)))
		}
		if wanted.squares {
			add(squaresSum, total(over(kept(squares))))
		}
		if wanted.probe {
			step, earlier, last := graph.Sub(x, kept(previous)), kept(probed), kept(previousGradient)
			difference := graph.Sub(last, earlier)
			add(curvature, dot(graph.Sub(grad, earlier), step))
			add(stepNormSq, dot(step, times(step)))
			add(cross, dot(last, over(earlier)))
			add(differenceSq, dot(difference, over(difference)))
		}
	}
	return t.withSample(graph.Stack(totals, 0), set, gradients)
}

// precise widens half precision, which cannot hold a sum of squares.
func precise(x *graph.Node) *graph.Node {
	if x.DType() == dtypes.Float64 {
		return x
	}
	return graph.ConvertDType(x, dtypes.Float32)
}

func dot(a, b *graph.Node) *graph.Node { return total(graph.Mul(a, b)) }

// total sums one axis at a time, as a long float32 sum drifts on the go backend.
func total(x *graph.Node) *graph.Node {
	if on := x.Graph().Backend(); !isGo(on) && on.HasSharedBuffers() && x.Rank() > 1 && x.Shape().Size() > 0 {
		// On a CPU, XLA sums one value at a time, and a matrix product is up to 15 times as fast.
		rows := graph.Reshape(x, -1, x.Shape().Dim(-1))
		x = graph.Einsum("ij,j->i", rows, graph.Ones(x.Graph(), shapes.Make(x.DType(), rows.Shape().Dim(-1))))
	}
	for x.Rank() > 0 {
		x = graph.ReduceSum(x, -1)
	}
	return x
}
