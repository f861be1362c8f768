//go:build !(goexperiment.simd && amd64)

package reduce

func addRow[T Float](sum []float64, row []T, weight float64) float64 {
	return addRowPortable(sum, row, weight)
}

func addFourRows[T Float](sum []float64, rows *[4][]T, weights, norms *[4]float64) {
	addFourRowsPortable(sum, rows, weights, norms)
}

func addSquares[T Float](squares []float64, row []T, weight float64) {
	addSquaresPortable(squares, row, weight)
}

func scale[T Float](dst []T, sum []float64, factor float64) float64 {
	return scalePortable(dst, sum, factor)
}

func normSq[T Float](x []T) float64 { return normSqPortable(x) }
