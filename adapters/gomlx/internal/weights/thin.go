package weights

import (
	"math/big"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
)

// A weight is thinned from largeSize values on, to about thinSize. The stride stays near maxStride or below, so that
// the few rows of an embedding that a batch moves are still seen.
const largeSize, thinSize, maxStride = 1 << 16, 1 << 14, 31

// IsLarge reports whether Thin leaves values out.
func (w *Weight) IsLarge() bool { return w.Shape().Size() >= largeSize }

// stride shares no factor with the length of any axis, so it meets all columns alike.
func (w *Weight) stride() int {
	size := w.Shape().Size()
	stride := min(maxStride, size/thinSize)
	for new(big.Int).GCD(nil, nil, big.NewInt(int64(stride)), big.NewInt(int64(size))).Int64() > 1 {
		stride++
	}
	return stride
}

// ThinShape is that of Thin's result.
func (w *Weight) ThinShape() shapes.Shape {
	if !w.IsLarge() {
		return w.Shape()
	}
	return shapes.Make(w.DType(), (w.Shape().Size()-1)/w.stride()+1)
}

// Thin takes evenly spaced values of x, which has the weight's shape. It takes all if the weight is not large.
func (w *Weight) Thin(x *graph.Node) *graph.Node {
	if !w.IsLarge() {
		return x
	}
	return graph.Slice(graph.Reshape(x, -1), graph.AxisRange().Stride(w.stride()))
}

// Whole scales a sum over Thin's values up to all of them.
func (w *Weight) Whole(sum *graph.Node) *graph.Node {
	if !w.IsLarge() {
		return sum
	}
	return graph.MulScalar(sum, float64(w.Shape().Size())/float64(w.ThinShape().Size()))
}
