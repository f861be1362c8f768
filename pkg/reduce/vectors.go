package reduce

import "github.com/estune/estune/pkg/chain"

// The functions here take vectors of one length. The metric p is a positive diagonal, or nil for the Euclidean one.

// GradNormSq returns gᵀP⁻¹g.
func GradNormSq[T Float](g, p []T) (sum float64) {
	if p == nil {
		return normSq(g)
	}
	for j, x := range g {
		sum += float64(x) * float64(x) / float64(p[j])
	}
	return sum
}

// DistanceSq returns dᵀPd for d = x − origin. A nil origin is 0.
func DistanceSq[T Float](x, origin, p []T) (sum float64) {
	for j, v := range x {
		d := float64(v)
		if origin != nil {
			d -= float64(origin[j])
		}
		sum += float64(d * d * diagonal(p, j))
	}
	return sum
}

// Probe holds the vectors of a probe: the weights before and after an update, and three gradients.
type Probe[T Float] struct {
	Before, After []T
	// GradBefore and GradAfter are those of the new batch, and OldGrad that of the update's own batch at Before.
	GradBefore, GradAfter, OldGrad []T
}

// Measure reduces the probe in the metric p.
func (v Probe[T]) Measure(p []T) chain.Probe {
	var curvature, stepNormSq, cross, differenceSq float64
	for j, before := range v.Before {
		d, g, old := float64(v.After[j])-float64(before), float64(v.GradBefore[j]), float64(v.OldGrad[j])
		metric := diagonal(p, j)
		inverse := 1 / metric
		curvature += float64((float64(v.GradAfter[j]) - g) * d)
		stepNormSq += float64(d * d * metric)
		cross += float64(old * g * inverse)
		differenceSq += float64((old - g) * (old - g) * inverse)
	}
	return chain.Probe{Curvature: curvature, StepNormSq: stepNormSq, Cross: chain.Known(cross), DifferenceSq: chain.Known(differenceSq)}
}

func diagonal[T Float](p []T, j int) float64 {
	if p == nil {
		return 1
	}
	return float64(p[j])
}
