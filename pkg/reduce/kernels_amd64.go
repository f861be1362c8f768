//go:build goexperiment.simd

package reduce

import (
	"simd/archsimd"
	"unsafe"
)

var hasAVX2 = archsimd.X86.AVX2()

type vector = archsimd.Float64x4

// load and store check no bounds: each kernel cuts its slices to one length before its loop. They call no other generic
// function, which would leave a check of its dictionary in the loop.

func load[T Float](s []T, j int) vector {
	p := unsafe.Add(unsafe.Pointer(unsafe.SliceData(s)), uintptr(j)*unsafe.Sizeof(T(0)))
	if unsafe.Sizeof(T(0)) == 4 {
		return archsimd.LoadFloat32x4Array((*[lanes]float32)(p)).ConvertToFloat64()
	}
	return archsimd.LoadFloat64x4Array((*[lanes]float64)(p))
}

func store[T Float](s []T, j int, v vector) {
	p := unsafe.Add(unsafe.Pointer(unsafe.SliceData(s)), uintptr(j)*unsafe.Sizeof(T(0)))
	if unsafe.Sizeof(T(0)) == 4 {
		v.ConvertToFloat32().StoreArray((*[lanes]float32)(p))
	} else {
		v.StoreArray((*[lanes]float64)(p))
	}
}

// join ends a kernel: scalar code runs slowly until the upper halves of the vector registers are cleared.
func join(v vector) float64 {
	var l [lanes]float64
	v.StoreArray(&l)
	archsimd.ClearAVXUpperBits()
	return joinLanes(&l)
}

// joinFour ends a kernel that has four sums.
func joinFour(sums *[4]float64, a, b, c, d vector) {
	// Each pair holds (lane 0 + lane 1) of two sums in its low half, and (lane 2 + lane 3) in its high half.
	first, second := a.ConcatAddPairsGrouped(b), c.ConcatAddPairsGrouped(d)
	first.GetLo().Add(first.GetHi()).Store(sums[:2])
	second.GetLo().Add(second.GetHi()).Store(sums[2:])
	archsimd.ClearAVXUpperBits()
}

func addRow[T Float](sum []float64, row []T, weight float64) float64 {
	if !hasAVX2 {
		return addRowPortable(sum, row, weight)
	}
	sum = sum[:len(row)]
	w, q := archsimd.BroadcastFloat64x4(weight), quarter(len(row))
	r0, r1, r2, r3 := row, row[q:], row[2*q:], row[3*q:]
	s0, s1, s2, s3 := sum, sum[q:], sum[2*q:], sum[3*q:]
	var n0, n1, n2, n3 vector
	for j := 0; j < q; j += lanes {
		x0, x1, x2, x3 := load(r0, j), load(r1, j), load(r2, j), load(r3, j)
		store(s0, j, x0.Mul(w).Add(load(s0, j)))
		store(s1, j, x1.Mul(w).Add(load(s1, j)))
		store(s2, j, x2.Mul(w).Add(load(s2, j)))
		store(s3, j, x3.Mul(w).Add(load(s3, j)))
		n0, n1, n2, n3 = n0.Add(x0.Mul(x0)), n1.Add(x1.Mul(x1)), n2.Add(x2.Mul(x2)), n3.Add(x3.Mul(x3))
	}
	var norms [4]float64
	joinFour(&norms, n0, n1, n2, n3)
	return joinLanes(&norms) + addRest(sum, row, weight, 4*q)
}

// addFourRows takes rows that are as long as sum.
func addFourRows[T Float](sum []float64, rows *[4][]T, weights, norms *[4]float64) {
	if !hasAVX2 {
		addFourRowsPortable(sum, rows, weights, norms)
		return
	}
	r0, r1, r2, r3, whole := rows[0], rows[1], rows[2], rows[3], len(sum)&^(lanes-1)
	w0, w1 := archsimd.BroadcastFloat64x4(weights[0]), archsimd.BroadcastFloat64x4(weights[1])
	w2, w3 := archsimd.BroadcastFloat64x4(weights[2]), archsimd.BroadcastFloat64x4(weights[3])
	var n0, n1, n2, n3 vector
	for j := 0; j < whole; j += lanes {
		x0, x1, x2, x3 := load(r0, j), load(r1, j), load(r2, j), load(r3, j)
		n0, n1, n2, n3 = n0.Add(x0.Mul(x0)), n1.Add(x1.Mul(x1)), n2.Add(x2.Mul(x2)), n3.Add(x3.Mul(x3))
		store(sum, j, load(sum, j).Add(x0.Mul(w0)).Add(x1.Mul(w1)).Add(x2.Mul(w2)).Add(x3.Mul(w3)))
	}
	if joinFour(norms, n0, n1, n2, n3); whole < len(sum) {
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
			x := load(row, j)
			store(squares, j, x.Mul(x).Mul(w).Add(load(squares, j)))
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
		x := load(sum, j).Mul(f)
		store(dst, j, x)
		norm = norm.Add(x.Mul(x))
	}
	return join(norm) + scaleRest(dst, sum, factor, whole)
}

func normSq[T Float](x []T) float64 {
	if !hasAVX2 {
		return normSqPortable(x)
	}
	q := quarter(len(x))
	r0, r1, r2, r3 := x, x[q:], x[2*q:], x[3*q:]
	var n0, n1, n2, n3 vector
	for j := 0; j < q; j += lanes {
		x0, x1, x2, x3 := load(r0, j), load(r1, j), load(r2, j), load(r3, j)
		n0, n1, n2, n3 = n0.Add(x0.Mul(x0)), n1.Add(x1.Mul(x1)), n2.Add(x2.Mul(x2)), n3.Add(x3.Mul(x3))
	}
	var norms [4]float64
	joinFour(&norms, n0, n1, n2, n3)
	return joinLanes(&norms) + normSqRest(x[4*q:])
}
