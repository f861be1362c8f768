//go:build !(goexperiment.simd && amd64)

package fused

// IsFast reports whether the kernels use vector instructions. Without them a backend is faster.
func IsFast() bool { return false }

func (o op) run(to, a, b, c *block, count int) {
	for i := range to[:count] {
		switch o {
		case fill:
			to[i] = a[0]
		case addProduct:
			to[i] = c[i] + float32(a[i]*b[i])
		case subtractProduct:
			to[i] = c[i] - float32(a[i]*b[i])
		default:
			to[i] = float32(o.apply(float64(a[i]), float64(b[i])))
		}
	}
}

func prefetch([]float32) {}
