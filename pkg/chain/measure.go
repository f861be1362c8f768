package chain

import (
	"encoding/json"
	"fmt"
	"slices"
)

// Measure is a set of costly measurements that plugins ask of the next step. A loop takes those that it can.
type Measure uint32

const (
	// MeasureProbe asks for Observation.Probe. The loop keeps this step's weights and gradient for it.
	MeasureProbe Measure = 1 << iota
	// MeasureNoise asks for per-sample or per-part norms.
	MeasureNoise
	// MeasureSampleGrads asks for Observation.SampleGrads.
	MeasureSampleGrads
	// MeasureMetric asks a preconditioned optimizer for Observation.MetricGradNormSq.
	MeasureMetric
	// MeasureDistance asks for Observation.DistanceSq.
	MeasureDistance
	// MeasureWeights asks for Observation.WeightNormSq.
	MeasureWeights
	// MeasureKeptLoss asks for Observation.KeptLoss.
	MeasureKeptLoss
)

var measureNames = []string{"probe", "noise", "sample_grads", "metric", "distance", "weights", "kept_loss"}

// Has reports whether m holds any measurement of other.
func (m Measure) Has(other Measure) bool { return m&other != 0 }

// Names lists the measurements as they are named on the wire.
func (m Measure) Names() []string {
	names := []string{}
	for i, name := range measureNames {
		if m.Has(1 << i) {
			names = append(names, name)
		}
	}
	return names
}

// parseMeasure is the inverse of Names.
func parseMeasure(names []string) (Measure, error) {
	var m Measure
	for _, name := range names {
		i := slices.Index(measureNames, name)
		if i < 0 {
			return 0, fmt.Errorf("unknown measurement %q; the known ones are %v", name, measureNames)
		}
		m |= 1 << i
	}
	return m, nil
}

// MarshalJSON writes a list of names.
func (m Measure) MarshalJSON() ([]byte, error) { return json.Marshal(m.Names()) }

// UnmarshalJSON reads a list of names.
func (m *Measure) UnmarshalJSON(data []byte) (err error) {
	var names []string
	if err = json.Unmarshal(data, &names); err == nil {
		*m, err = parseMeasure(names)
	}
	return err
}

// withImplied adds what the other measurements cannot be read without.
func (m Measure) withImplied() Measure {
	if m.Has(MeasureNoise | MeasureDistance | MeasureWeights) {
		m |= MeasureMetric
	}
	return m
}
