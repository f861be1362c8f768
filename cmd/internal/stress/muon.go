package stress

import (
	"math"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
)

// orthogonalise replaces x by Muon's five Newton–Schulz steps toward its polar factor, at the size of Adam's update.
func orthogonalise(x matrix) {
	all, side := blas32.Vector{N: len(x.Data), Data: x.Data, Inc: 1}, min(x.Rows, x.Cols)
	blas32.Scal(1/(blas32.Nrm2(all)+1e-30), all)
	gram, factor, old := newMatrix(side, side), newMatrix(side, side), newMatrix(x.Rows, x.Cols)
	for range 5 {
		copy(old.Data, x.Data)
		left, right := factor, old
		if x.Rows > x.Cols {
			blas32.Gemm(blas.Trans, blas.NoTrans, 1, x, x, 0, gram)
			left, right = old, factor
		} else {
			blas32.Gemm(blas.NoTrans, blas.Trans, 1, x, x, 0, gram)
		}
		copy(factor.Data, gram.Data)
		blas32.Gemm(blas.NoTrans, blas.NoTrans, 2.0315, gram, gram, -4.775, factor)
		blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, left, right, 3.4445, x)
	}
	blas32.Scal(float32(0.2*math.Sqrt(float64(max(x.Rows, x.Cols)))), all)
}
