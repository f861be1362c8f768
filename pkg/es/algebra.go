package es

import "math"

// The terms of the model, and the place of the response or residual after them.
const (
	termGap = iota
	termGrad
	termBase
	terms
	response = terms
)

// collinear is the squared sine below which a vector is taken to lie in the span of others.
const collinear = 1e-20

type vector = [terms]float64

// projection is a column in the basis of the instruments, followed by its part in each belief.
type projection = [terms + maxBeliefs]float64

// form is a symmetric quadratic form in a change of the coefficients, extended by a constant 1.
type form [terms + 1][terms + 1]float64

func dot(a, b []float64) (sum float64) {
	b = b[:len(a)]
	for i, x := range a {
		sum += x * b[i]
	}
	return sum
}

// addScaled adds factor·b to a.
func addScaled(a []float64, factor float64, b []float64) {
	b = b[:len(a)]
	for i := range a {
		a[i] += factor * b[i]
	}
}

func scale(a []float64, factor float64) {
	for i := range a {
		a[i] *= factor
	}
}

// normalise divides a by its largest magnitude, which it returns, or returns 1 if a is zero.
func normalise(a []float64) float64 {
	top := 0.0
	for _, x := range a {
		if x = math.Abs(x); x > top {
			top = x
		}
	}
	if top < 1/math.MaxFloat64*4 {
		clear(a)
		return 1
	}
	scale(a, 1/top)
	return top
}

// orthonormalise makes column orthogonal to the orthonormal basis, and of length 1. It stores what it took away in
// shares and returns the length that was left. A column in the span of the basis becomes zero.
func orthonormalise(column []float64, basis [][]float64, shares []float64) float64 {
	before := dot(column, column)
	for i, b := range basis {
		shares[i] = dot(column, b)
		addScaled(column, -shares[i], b)
	}
	after := dot(column, column)
	if after <= collinear*before {
		clear(column)
		return 0
	}
	length := math.Sqrt(after)
	scale(column, 1/length)
	return length
}

// leastSquares minimises ‖columns[response] − Σ θⱼ·columns[j]‖² over the chosen terms. It fails if they are collinear.
func leastSquares(columns [terms + 1]projection, chosen []int) (theta vector, misfit float64, ok bool) {
	var basis [terms][]float64
	var upper [terms]vector
	var projected vector
	rest := columns[response][:]
	for i, j := range chosen {
		basis[i] = columns[j][:]
		if upper[i][i] = orthonormalise(basis[i], basis[:i], upper[i][:]); upper[i][i] == 0 {
			return theta, 0, false
		}
		projected[i] = dot(rest, basis[i])
		addScaled(rest, -projected[i], basis[i])
	}
	for i := len(chosen) - 1; i >= 0; i-- {
		theta[chosen[i]] = projected[i] / upper[i][i]
		addScaled(projected[:i], -theta[chosen[i]], upper[i][:])
	}
	return theta, dot(rest, rest), true
}

// supports lists the sets of terms, so that of two equally good fits the one that asks less of B comes first.
var supports = [][]int{
	{termBase}, {termGap}, {termBase, termGap}, {termGrad}, {termBase, termGrad}, {termGap, termGrad},
	{termBase, termGap, termGrad},
}

// nonNegativeLeastSquares is leastSquares over θ ≥ 0. With three terms, trying every support is exact and quick.
func nonNegativeLeastSquares(columns *[terms + 1]projection) (best vector) {
	least := dot(columns[response][:], columns[response][:])
	tie := 1e-26 * least
	for _, chosen := range supports {
		theta, misfit, ok := leastSquares(*columns, chosen)
		if ok && min(theta[0], theta[1], theta[2]) >= 0 && misfit < least*(1-1e-9)-tie {
			best, least = theta, misfit
		}
	}
	return best
}
