package es

import "math"

// beliefRows is the number of rows that the beliefs count as, whose errors are known and not estimated.
const beliefRows = 12

// threshold is the critical value for coefficient j. The weights never even out the errors exactly, so it is raised
// if the rows that decide this coefficient vary more than the rest, and also if they are few.
func (s *solver) threshold(j int) float64 {
	residuals := s.columns[response]
	freedom := float64(len(residuals) - terms)
	if s.believed > 0 {
		freedom += beliefRows
	}
	k, l := (j+1)%terms, (j+2)%terms
	// The blend of instruments that sees nothing of the other two terms.
	a, b := &s.projected[k], &s.projected[l]
	blend := vector{a[1]*b[2] - a[2]*b[1], a[2]*b[0] - a[0]*b[2], a[0]*b[1] - a[1]*b[0]}
	length := math.Sqrt(dot(blend[:], blend[:]))
	variance := s.spread[response][response]
	if !(length > 1e-10*math.Sqrt(dot(a[:], a[:])*dot(b[:], b[:])) && variance > 0) {
		return critical(freedom)
	}
	scale(blend[:], 1/length)
	var local, informed, concentration float64
	z0, z1, z2 := s.instruments[0][:len(residuals)], s.instruments[1][:len(residuals)], s.instruments[2][:len(residuals)]
	for i, r := range residuals {
		h := blend[0]*z0[i] + blend[1]*z1[i] + blend[2]*z2[i]
		leverage := z0[i]*z0[i] + z1[i]*z1[i] + z2[i]*z2[i]
		local += h * h * r * r
		informed += h * h * (1 - leverage)
		concentration += h * h * h * h
	}
	if concentration == 0 {
		return critical(freedom) // The instruments are collinear, and no row decides the coefficient.
	}
	// The pooled variance counts as this many of the deciding rows.
	const pooledRows = 4
	rows := 1 / concentration
	ratio := (rows*local/variance + pooledRows) / (rows*max(0, informed) + pooledRows)
	// Beliefs err on the wide side, which makes up for a ratio that is too low unless the rows are skewed.
	if ratio = max(ratio, min(1, 2*s.skew)); s.believed == 0 {
		ratio = max(1, ratio)
	}
	return ratio * critical(min(freedom, 2*rows+pooledRows+float64(s.believed*beliefRows)))
}

// stretches is the number of parts of the run in which drift looks for a shared error.
const stretches = 8

// drift is the factor by which errors that neighbouring rows share raise the variance of a mean. It is 1 unless the
// residuals show more of that than chance would.
func drift(residuals []float64, variance float64) float64 {
	n := len(residuals)
	if n < stretches || !(variance > 0) {
		return 1
	}
	var between float64
	for i := range stretches {
		stretch, sum := residuals[i*n/stretches:(i+1)*n/stretches], 0.0
		for _, r := range stretch {
			sum += r
		}
		between += sum * sum / float64(len(stretch))
	}
	// By chance this ratio is about 1, and seldom over 2. The fit hides about half of a trend.
	ratio := between / (stretches - 1) / variance
	correlation := dot(residuals[1:], residuals) / (float64(n) * variance)
	correlation = min(0.99, correlation-1/math.Sqrt(float64(n)))
	return max(1, 2*ratio-3, (1+correlation)/(1-correlation))
}
