package persample

import (
	"slices"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/autodiff"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/layers/activation"
	"github.com/gomlx/gomlx/ml/nn"

	"github.com/estune/estune/adapters/gomlx/internal/device"
	"github.com/estune/estune/adapters/gomlx/internal/private"
)

func (u use) dot() share {
	weight, data := dotSide(u.node, u.k), dotSide(u.node, 1-u.k)
	return u.matrix(weight, data, u.delta.stack, func() *graph.Node { return u.operand(1 - u.k) })
}

// matrix is the share of a weight that is contracted with the samples' data.
func (u use) matrix(weight, data side, delta, operand func() *graph.Node) share {
	w, order := u.input(), slices.Concat(weight.batch, weight.contracting, weight.cross)
	shape := outerShape{
		positions: product(sizes(u.node, data.outputCross)) / u.samples,
		inputs:    product(sizes(w, weight.contracting)), outputs: product(sizes(w, weight.cross)), inputAxes: positionsFirst,
	}
	return outer(shape,
		func() *graph.Node { return mergeAxes(operand(), data.batch, data.cross, data.contracting) },
		func() *graph.Node {
			return graph.ConvertDType(mergeAxes(delta(), data.outputBatch, data.outputCross, weight.outputCross), device.Precise(w).DType())
		},
	).rearranged(func(stack *graph.Node) *graph.Node {
		return untransposeStack(reshapeStack(stack, sizes(w, order)...), order)
	})
}

func (u use) dense() share {
	config := private.Setting[compute.DenseConfig](u.node, "Options")
	rows := span(0, u.node.Inputs()[0].Rank()-1)
	delta := u.beforeActivation(config)
	if u.k == 2 {
		return delta.mapped(func(d *graph.Node) *graph.Node { return sumStack(d, rows, u.input()) })
	}
	weight := side{contracting: []int{0}, outputCross: others(u.node, rows)}
	if config.WeightLayout == compute.DenseLayoutOutputsInput {
		weight.contracting[0] = u.input().Rank() - 1
	}
	weight.cross = others(u.input(), weight.contracting)
	data := side{contracting: []int{len(rows)}, cross: rows, outputCross: rows}
	return u.matrix(weight, data, delta.stack, func() *graph.Node { return u.operand(0) })
}

// beforeActivation takes the gradient back through an activation that is fused into a dense layer.
func (u use) beforeActivation(config compute.DenseConfig) share {
	switch config.Activation.Type {
	case compute.ActivationNone:
		return u.delta
	case compute.ActivationRelu:
		return u.delta.mapped(func(d *graph.Node) *graph.Node { return graph.Mul(d, graph.Sign(u.stackOf(u.node))) })
	}
	return u.delta.mapped(func(d *graph.Node) *graph.Node {
		inputs := append(slices.Clone(u.node.Inputs()), nil)
		before := nn.Dense(inputs[0], inputs[1], inputs[2], config.WeightLayout)
		kinds := activation.TypeValues()
		kind := kinds[slices.IndexFunc(kinds, func(kind activation.Type) bool { return kind.ToBackend().Type == config.Activation.Type })]
		return graph.Mul(d, u.stackOf(autodiff.Gradient(graph.ReduceAllSum(activation.Apply(kind, before)), before)[0]))
	})
}

func (u use) layerNorm() share {
	config := private.Setting[compute.FusedLayerNormConfig](u.node, "Config")
	isGain := u.k == 1 && private.HasOperand(u.node, "Gamma")
	return u.delta.mapped(func(d *graph.Node) *graph.Node {
		if x, axes := u.operand(0), shifted(config.Axes); isGain && config.RMSNorm {
			d = graph.Mul(d, nn.RMSNorm(x, nil, axes, config.Epsilon, 0, x.DType()))
		} else if isGain {
			d = graph.Mul(d, nn.LayerNorm(x, axes, config.Epsilon, nil, nil, nil))
		}
		return sumStack(d, others(u.node, config.Axes), u.input())
	})
}

// convolution treats the kernel as a matrix that multiplies the input's patches.
func (u use) convolution() share {
	axes, kernel := private.Setting[compute.ConvolveAxesConfig](u.node, "Axes"), u.input()
	groups := max(1, private.Setting[int](u.node, "ChannelGroupCount"))
	window, channels := sizes(kernel, axes.KernelSpatial), dims(kernel)[axes.KernelInputChannels]
	shape := outerShape{
		positions: u.node.Shape().Size() / dims(u.node)[axes.OutputChannels] / u.samples,
		inputs:    product(window) * channels, outputs: dims(kernel)[axes.KernelOutputChannels] / groups, inputAxes: inputsFirst,
	}
	order := slices.Concat(axes.KernelSpatial, []int{axes.KernelInputChannels, axes.KernelOutputChannels})
	return outer(shape,
		func() *graph.Node {
			patches := u.patches(axes, window)
			for i, patch := range patches {
				patches[i] = reshapeStack(patch, groups, channels, shape.positions)
			}
			return graph.Concatenate(patches, 2)
		},
		func() *graph.Node {
			delta := mergeAxes(u.delta.stack(), slices.Concat([]int{axes.OutputBatch}, axes.OutputSpatial), []int{axes.OutputChannels})
			return transposeStack(reshapeStack(delta, shape.positions, groups, -1), []int{1, 0, 2})
		},
	).rearranged(func(stack *graph.Node) *graph.Node {
		stack = transposeStack(stack, []int{1, 0, 2})
		return untransposeStack(reshapeStack(stack, sizes(kernel, order)...), order)
	})
}

// patches has, for each entry of the window in row-major order, the input that it meets at each output position.
// Channels come first, so that slicing and joining copy long runs.
func (u use) patches(axes compute.ConvolveAxesConfig, window []int) []*graph.Node {
	x := transposeStack(u.operand(0), slices.Concat([]int{axes.InputChannels, axes.InputBatch}, axes.InputSpatial))
	spatial := span(3, len(window))
	padding := make([]compute.PadAxis, x.Rank())
	for i, axis := range spatial {
		ends := at(private.Setting[[][2]int](u.node, "Paddings"), i, [2]int{})
		padding[axis] = compute.PadAxis{Start: ends[0], End: ends[1], Interior: at(private.Setting[[]int](u.node, "InputDilations"), i, 1) - 1}
	}
	x = graph.Pad(x, graph.ScalarZero(x.Graph(), x.DType()), padding...)
	patches := make([]*graph.Node, product(window))
	for entry := range patches {
		ranges := slices.Repeat([]graph.SliceAxisSpec{graph.AxisRange()}, x.Rank())
		for i, axis := range spatial {
			start := entry / product(window[i+1:]) % window[i] * at(private.Setting[[]int](u.node, "KernelDilations"), i, 1)
			stride := at(private.Setting[[]int](u.node, "Strides"), i, 1)
			ranges[axis] = graph.AxisRange(start, start+(dims(u.node)[axes.OutputSpatial[i]]-1)*stride+1).Stride(stride)
		}
		patches[entry] = graph.Slice(x, ranges...)
	}
	return patches
}

// embedding has the rule for taking whole rows of a table.
func (u use) embedding() (share, bool) {
	table, indices := u.input(), u.node.Inputs()[1]
	last, rowAxes := indices.Rank()-1, span(indices.Rank()-1, table.Rank()-1)
	if private.Setting[int](u.node, "IndexVectorAxis") != last || dims(indices)[last] != 1 ||
		!slices.Equal(private.Setting[[]int](u.node, "StartIndexMap"), []int{0}) || !slices.Equal(private.Setting[[]int](u.node, "OffsetOutputAxes"), rowAxes) ||
		!slices.Equal(private.Setting[[]int](u.node, "SliceSizes"), slices.Concat([]int{1}, dims(table)[1:])) {
		return share{}, false
	}
	looked := func() (rows, delta *graph.Node) {
		delta = mergeAxes(u.delta.stack(), span(0, last), rowAxes)
		return graph.BroadcastToDims(reshapeStack(u.operand(1), -1, 1), dims(delta)[0], dims(delta)[1], 1), delta
	}
	s := share{stack: func() *graph.Node {
		rows, delta := looked()
		g, samples := delta.Graph(), dims(delta)[0]
		rows = graph.ConvertDType(rows, dtypes.Int32)
		rows = graph.Concatenate([]*graph.Node{graph.Iota(g, rows.Shape(), 0), rows}, -1)
		zeros := graph.Zeros(g, shapes.Make(delta.DType(), samples, dims(table)[0], dims(delta)[2]))
		return reshapeStack(graph.ScatterSum(zeros, rows, delta, false, false), dims(table)...)
	}}
	if positions := indices.Shape().Size() / max(1, u.samples); positions*positions < table.Shape().Size() {
		// Two positions meet in the norm only where they took the same row.
		s.normsSq = func() *graph.Node {
			rows, delta := looked()
			same := graph.ConvertDType(graph.Equal(rows, transposeStack(rows, []int{1, 0})), delta.DType())
			return sumEach(graph.Mul(same, graph.Einsum("btn,bsn->bts", delta, delta)))
		}
	}
	return s, true
}
