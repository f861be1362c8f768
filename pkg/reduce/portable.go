package reduce

// These kernels define the results; the AVX2 ones follow them operation for operation. A sum along a row is kept in
// four lanes, with the last few values in a fifth. float64(a*b) stops the compiler from fusing a product into a sum.

const lanes = 4

func joinLanes(l *[lanes]float64) float64 { return (l[0] + l[1]) + (l[2] + l[3]) }

// quarter is the length of four equal runs of whole lanes. A lone row is cut into those, so that no sum waits for the
// one before.
func quarter(width int) int { return width / (4 * lanes) * lanes }

// addRowPortable does sum += weight·row and returns ‖row‖².
func addRowPortable[T Float](sum []float64, row []T, weight float64) float64 {
	var norms [4]float64
	q := quarter(len(row))
	for i := range norms {
		norms[i] = addRun(sum[i*q:], row[i*q:][:q], weight)
	}
	return joinLanes(&norms) + addRest(sum, row, weight, 4*q)
}

// addRun is addRow in one run of lanes.
func addRun[T Float](sum []float64, row []T, weight float64) float64 {
	var a, b, c, d float64
	sum = sum[:len(row)]
	j := 0
	for ; j <= len(row)-lanes; j += lanes {
		r, s := row[j:j+lanes:j+lanes], sum[j:j+lanes:j+lanes]
		x0, x1, x2, x3 := float64(r[0]), float64(r[1]), float64(r[2]), float64(r[3])
		s[0], s[1] = s[0]+float64(weight*x0), s[1]+float64(weight*x1)
		s[2], s[3] = s[2]+float64(weight*x2), s[3]+float64(weight*x3)
		a, b, c, d = a+float64(x0*x0), b+float64(x1*x1), c+float64(x2*x2), d+float64(x3*x3)
	}
	return (a + b) + (c + d) + addRest(sum, row, weight, j)
}

// addRest is addRow from the index j on, one value at a time.
func addRest[T Float](sum []float64, row []T, weight float64, j int) (normSq float64) {
	for ; j < len(row); j++ {
		x := float64(row[j])
		sum[j] += float64(weight * x)
		normSq += float64(x * x)
	}
	return normSq
}

func addFourRowsPortable[T Float](sum []float64, rows *[4][]T, weights, norms *[4]float64) {
	for i, row := range rows {
		norms[i] = addRun(sum, row, weights[i])
	}
}

// addSquaresPortable does squares += weight·row², for each coordinate.
func addSquaresPortable[T Float](squares []float64, row []T, weight float64) {
	squares = squares[:len(row)]
	for j, x := range row {
		squares[j] += float64(weight * (float64(x) * float64(x)))
	}
}

// scalePortable does dst = factor·sum and returns ‖dst‖² as it was before rounding.
func scalePortable[T Float](dst []T, sum []float64, factor float64) float64 {
	var norms [lanes]float64
	whole := len(sum) &^ (lanes - 1)
	for j, s := range sum[:whole] {
		x := factor * s
		dst[j] = T(x)
		norms[j&(lanes-1)] += float64(x * x)
	}
	return joinLanes(&norms) + scaleRest(dst, sum, factor, whole)
}

func scaleRest[T Float](dst []T, sum []float64, factor float64, j int) (normSq float64) {
	for ; j < len(sum); j++ {
		x := factor * sum[j]
		dst[j] = T(x)
		normSq += float64(x * x)
	}
	return normSq
}

// normSqPortable returns ‖x‖².
func normSqPortable[T Float](x []T) float64 {
	var norms [4]float64
	q := quarter(len(x))
	for i := range norms {
		var a, b, c, d float64
		for run := x[i*q:][:q]; len(run) >= lanes; run = run[lanes:] {
			x0, x1, x2, x3 := float64(run[0]), float64(run[1]), float64(run[2]), float64(run[3])
			a, b, c, d = a+float64(x0*x0), b+float64(x1*x1), c+float64(x2*x2), d+float64(x3*x3)
		}
		norms[i] = (a + b) + (c + d)
	}
	return joinLanes(&norms) + normSqRest(x[4*q:])
}

func normSqRest[T Float](x []T) (normSq float64) {
	for _, v := range x {
		normSq += float64(float64(v) * float64(v))
	}
	return normSq
}
