package fused

import (
	"math"

	"github.com/gomlx/gomlx/core/graph"
)

type op int

// keepsIntegers relies on this order.
const (
	load op = iota + 1
	store
	constant
	sum
	// fill repeats a scalar.
	fill
	add
	subtract
	multiply
	maximum
	minimum
	absolute
	negate
	divide
	root
	power
	convert
	// These give c + a·b and c − a·b, with the product rounded.
	addProduct
	subtractProduct
)

var arithmetic = map[graph.NodeType]op{
	graph.NodeTypeAdd: add, graph.NodeTypeSub: subtract, graph.NodeTypeMul: multiply, graph.NodeTypeDiv: divide,
	graph.NodeTypeMax: maximum, graph.NodeTypeMin: minimum, graph.NodeTypeAbs: absolute, graph.NodeTypeNeg: negate,
	graph.NodeTypeSqrt: root, graph.NodeTypePow: power, graph.NodeTypeConvertDType: convert,
}

func (o op) keepsIntegers() bool { return o < divide }

func (o op) isScalarOnly() bool { return o == power || o == convert }

// apply does arithmetic on scalars. Rounding its result to float32 gives that of float32 arithmetic.
func (o op) apply(a, b float64) float64 {
	switch o {
	case add:
		return a + b
	case subtract:
		return a - b
	case multiply:
		return a * b
	case divide:
		return a / b
	case maximum:
		return max(a, b)
	case minimum:
		return min(a, b)
	case absolute:
		return math.Abs(a)
	case negate:
		return -a
	case root:
		return math.Sqrt(a)
	case power:
		return math.Pow(a, b)
	}
	return a
}

// entry reads a flat tensor. Tracing refuses a value of any other type.
func entry(flat any, i int) float64 {
	switch flat := flat.(type) {
	case []float32:
		return float64(flat[i])
	case []float64:
		return flat[i]
	case []int64:
		return float64(flat[i])
	}
	return math.NaN()
}

func setEntry(flat any, i int, x float64) {
	switch flat := flat.(type) {
	case []float32:
		flat[i] = float32(x)
	case []float64:
		flat[i] = x
	case []int64:
		flat[i] = int64(x)
	}
}
