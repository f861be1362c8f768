//go:build goexperiment.simd

package reduce

import (
	"simd/archsimd"
	"unsafe"
)

var hasAVX2 = archsimd.X86.AVX2() && archsimd.X86.FMA()

type vector = archsimd.Float64x4

func isFloat32[T Float]() bool { return unsafe.Sizeof(T(0)) == 4 }

// at is the address of s[j], unchecked: each kernel cuts its slices to one length before its loop.
func at[T Float](s []T, j int) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(unsafe.SliceData(s)), uintptr(j)*unsafe.Sizeof(T(0)))
}

func load[T Float](p unsafe.Pointer) vector {
	if isFloat32[T]() {
		return archsimd.LoadFloat32x4Array((*[4]float32)(p)).ConvertToFloat64()
	}
	return archsimd.LoadFloat64x4Array((*[4]float64)(p))
}

// mulAdd is a·b + c. The product of two float32 values is exact in float64, so only there does fusing change nothing.
func mulAdd[T Float](a, b, c vector) vector {
	if isFloat32[T]() {
		return a.MulAdd(b, c)
	}
	return a.Mul(b).Add(c)
}

// join ends a kernel: scalar code runs slowly until the upper halves of the vector registers are cleared.
func join(v vector) float64 {
	var l [lanes]float64
	v.StoreArray(&l)
	archsimd.ClearAVXUpperBits()
	return joinLanes(&l)
}

func addRow[T Float](sum []float64, row []T, weight float64) float64 {
	if !hasAVX2 {
		return addRowPortable(sum, row, weight)
	}
	sum = sum[:len(row)]
	w, whole := archsimd.BroadcastFloat64x4(weight), len(row)&^(lanes-1)
	var norm vector
	for j := 0; j < whole; j += lanes {
		x, s := load[T](at(row, j)), (*[lanes]float64)(at(sum, j))
		x.Mul(w).Add(archsimd.LoadFloat64x4Array(s)).StoreArray(s)
		norm = norm.Add(x.Mul(x))
	}
	return join(norm) + addRest(sum, row, weight, whole)
}

func addFourRows[T Float](sum []float64, rows *[4][]T, weights, norms *[4]float64) {
	if !hasAVX2 {
		addFourRowsPortable(sum, rows, weights, norms)
		return
	}
	r0, r1, r2, r3 := rows[0][:len(sum)], rows[1][:len(sum)], rows[2][:len(sum)], rows[3][:len(sum)]
	w0, w1 := archsimd.BroadcastFloat64x4(weights[0]), archsimd.BroadcastFloat64x4(weights[1])
	w2, w3 := archsimd.BroadcastFloat64x4(weights[2]), archsimd.BroadcastFloat64x4(weights[3])
	var n0, n1, n2, n3 vector
	whole := len(sum) &^ (lanes - 1)
	for j := 0; j < whole; j += lanes {
		x0, x1, x2, x3 := load[T](at(r0, j)), load[T](at(r1, j)), load[T](at(r2, j)), load[T](at(r3, j))
		n0, n1, n2, n3 = mulAdd[T](x0, x0, n0), mulAdd[T](x1, x1, n1), mulAdd[T](x2, x2, n2), mulAdd[T](x3, x3, n3)
		s := (*[lanes]float64)(at(sum, j))
		total := mulAdd[T](x1, w1, mulAdd[T](x0, w0, archsimd.LoadFloat64x4Array(s)))
		mulAdd[T](x3, w3, mulAdd[T](x2, w2, total)).StoreArray(s)
	}
	// Each pair holds (lane 0 + lane 1) of two rows in its low half, and (lane 2 + lane 3) in its high half.
	first, second := n0.ConcatAddPairsGrouped(n1), n2.ConcatAddPairsGrouped(n3)
	first.GetLo().Add(first.GetHi()).Store(norms[:2])
	second.GetLo().Add(second.GetHi()).Store(norms[2:])
	archsimd.ClearAVXUpperBits()
	if whole < len(sum) {
		for i, row := range rows {
			norms[i] += addRest(sum, row, weights[i], whole)
		}
	}
}

func addSquares[T Float](squares []float64, row []T, weight float64) {
	whole := 0
	if hasAVX2 {
		squares, whole = squares[:len(row)], len(row)&^(lanes-1)
		w := archsimd.BroadcastFloat64x4(weight)
		for j := 0; j < whole; j += lanes {
			x, s := load[T](at(row, j)), (*[lanes]float64)(at(squares, j))
			x.Mul(x).Mul(w).Add(archsimd.LoadFloat64x4Array(s)).StoreArray(s)
		}
		archsimd.ClearAVXUpperBits()
	}
	addSquaresPortable(squares[whole:], row[whole:], weight)
}

func scale[T Float](dst []T, sum []float64, factor float64) float64 {
	if !hasAVX2 {
		return scalePortable(dst, sum, factor)
	}
	dst = dst[:len(sum)]
	f, whole := archsimd.BroadcastFloat64x4(factor), len(sum)&^(lanes-1)
	var norm vector
	for j := 0; j < whole; j += lanes {
		x := load[float64](at(sum, j)).Mul(f)
		if isFloat32[T]() {
			x.ConvertToFloat32().StoreArray((*[lanes]float32)(at(dst, j)))
		} else {
			x.StoreArray((*[lanes]float64)(at(dst, j)))
		}
		norm = norm.Add(x.Mul(x))
	}
	return join(norm) + scaleRest(dst, sum, factor, whole)
}

func normSq[T Float](x []T) float64 {
	if !hasAVX2 {
		return normSqPortable(x)
	}
	whole := len(x) &^ (lanes - 1)
	var norm vector
	for j := 0; j < whole; j += lanes {
		v := load[T](at(x, j))
		norm = norm.Add(v.Mul(v))
	}
	return join(norm) + normSqRest(x[whole:])
}
