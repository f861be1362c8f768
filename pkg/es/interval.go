package es

import "math"

// span is an interval. It is empty while low > high.
type span struct{ low, high float64 }

func (s *span) include(x float64) { s.low, s.high = min(s.low, x), max(s.high, x) }

// at evaluates the form between two points.
func (f *form) at(a, b *[terms + 1]float64) (sum float64) {
	for i := range f {
		sum += a[i] * (f[i][0]*b[0] + f[i][1]*b[1] + f[i][2]*b[2] + f[i][3]*b[3])
	}
	return sum
}

// reach is the range of coefficient j over the changes d of theta with f(d) ≤ 0 and theta + d ≥ 0. At an end of that
// range each other coefficient is either 0 or at its best value, which leaves four lines to search.
func (f *form) reach(j int, theta *vector) span {
	k, l := (j+1)%terms, (j+2)%terms
	if f[k][k] < 0 || f[l][l] < 0 || f[k][l] < -(1+1e-9)*math.Sqrt(f[k][k]*f[l][l]) {
		return span{0, math.Inf(1)} // The other two can grow without limit, whatever this one is.
	}
	var changes span
	for _, free := range [...][2]bool{{false, false}, {true, false}, {false, true}, {true, true}} {
		origin, direction, ok := f.valley(j, free, theta)
		if !ok {
			continue
		}
		allowed := span{math.Inf(-1), math.Inf(1)}
		for i := range terms {
			switch start := theta[i] + origin[i]; {
			case direction[i] > 0:
				allowed.low = max(allowed.low, -start/direction[i])
			case direction[i] < 0:
				allowed.high = min(allowed.high, -start/direction[i])
			case start < 0:
				allowed.high = math.Inf(-1)
			}
		}
		f.search(&origin, &direction, allowed, &changes)
	}
	return span{max(0, theta[j]+changes.low), theta[j] + changes.high}
}

// valley is the line on which, as coefficient j changes, the free others minimise f and the rest are 0.
func (f *form) valley(j int, free [2]bool, theta *vector) (origin, direction [terms + 1]float64, ok bool) {
	others := [2]int{(j + 1) % terms, (j + 2) % terms}
	origin[response], direction[j] = 1, 1
	curvature := [2][2]float64{{1, 0}, {0, 1}}
	for a, k := range others {
		if free[a] {
			curvature[a][a] = f[k][k]
		} else {
			origin[k] = -theta[k]
		}
	}
	if free[0] && free[1] {
		curvature[0][1] = f[others[0]][others[1]]
	}
	determinant := curvature[0][0]*curvature[1][1] - curvature[0][1]*curvature[0][1]
	if !(curvature[0][0] > 0 && determinant > 1e-13*curvature[0][0]*curvature[1][1]) {
		return origin, direction, false
	}
	for _, point := range [...]*[terms + 1]float64{&origin, &direction} {
		var slope [2]float64
		for a, k := range others {
			if free[a] {
				slope[a] = dot(f[k][:], point[:])
			}
		}
		point[others[0]] -= (curvature[1][1]*slope[0] - curvature[0][1]*slope[1]) / determinant
		point[others[1]] -= (curvature[0][0]*slope[1] - curvature[0][1]*slope[0]) / determinant
	}
	return origin, direction, true
}

// search widens found to every allowed t with f(origin + t·direction) ≤ 0.
func (f *form) search(origin, direction *[terms + 1]float64, allowed span, found *span) {
	if allowed.low > allowed.high {
		return
	}
	a, b, c := f.at(direction, direction), f.at(origin, direction), f.at(origin, origin)
	for _, t := range [...]float64{allowed.low, allowed.high} {
		if math.IsInf(t, 1) && a <= 0 || (a*t+2*b)*t+c <= 0 {
			found.include(t)
		}
	}
	if discriminant := b*b - a*c; discriminant >= 0 {
		q := -b - math.Copysign(math.Sqrt(discriminant), b)
		for _, t := range [...]float64{q / a, c / q} {
			if t >= allowed.low && t <= allowed.high {
				found.include(t)
			}
		}
	}
}

// critical is the square of the 95% point of Student's t, by its expansion in 1/freedom (Abramowitz and Stegun
// 26.7.5). It is within 4% at one degree of freedom and 0.3% at two.
func critical(freedom float64) float64 {
	x := 1 / max(1, freedom)
	t := 1.6448536 + x*(1.5237691+x*(1.4202030+x*(0.9830021+x*0.4338763)))
	return t * t
}
