//go:build goexperiment.simd

package fused

import (
	"simd"
	"simd/archsimd"
)

// IsFast reports whether the kernels use vector instructions. Without them a backend is faster.
func IsFast() bool { return archsimd.X86.AVX2() }

// run applies the operation to count entries, and to some that follow them.
func (o op) run(to, a, b, c *block, count int) {
	if runVectors(o, to, a, b, c, count); IsFast() {
		// Scalar code runs slowly until they are cleared.
		archsimd.ClearAVXUpperBits()
	}
}

func runVectors(o op, to, a, b, c *block, count int) {
	first := simd.BroadcastFloat32s(a[0])
	// These spare the loops their checks.
	width, _, _ := first.Len(), to[0], b[0]
	last := min(count-1, blockSize-width)
	switch o {
	case add:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Add(simd.LoadFloat32s(b[i:])).Store(to[i:])
		}
	case subtract:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Sub(simd.LoadFloat32s(b[i:])).Store(to[i:])
		}
	case multiply:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Mul(simd.LoadFloat32s(b[i:])).Store(to[i:])
		}
	case addProduct:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(c[i:]).Add(simd.LoadFloat32s(a[i:]).Mul(simd.LoadFloat32s(b[i:]))).Store(to[i:])
		}
	case subtractProduct:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(c[i:]).Sub(simd.LoadFloat32s(a[i:]).Mul(simd.LoadFloat32s(b[i:]))).Store(to[i:])
		}
	case fill:
		for i := 0; i <= last; i += width {
			first.Store(to[i:])
		}
	case divide:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Div(simd.LoadFloat32s(b[i:])).Store(to[i:])
		}
	case maximum:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Max(simd.LoadFloat32s(b[i:])).Store(to[i:])
		}
	case minimum:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Min(simd.LoadFloat32s(b[i:])).Store(to[i:])
		}
	case absolute:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Abs().Store(to[i:])
		}
	case negate:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Neg().Store(to[i:])
		}
	case root:
		for i := 0; i <= last; i += width {
			simd.LoadFloat32s(a[i:]).Sqrt().Store(to[i:])
		}
	}
}

// prefetch has entries read from memory while those before them are worked on, which saves a third of the time.
//
//go:noescape
func prefetch(entries []float32)
