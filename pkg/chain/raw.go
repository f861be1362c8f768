package chain

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/estune/estune/pkg/chain/internal/response"
)

// Raw is what a loop reports in place of a metric that it cannot state. The chain works it into the rest of the
// observation and clears it, so neither plugins nor logs see it.
type Raw struct {
	// Clipping is the factor by which the loop has multiplied the gradient, or 0 if it has not. The parts and the probe
	// are then of gradients before any clipping, and all else is of the clipped one.
	Clipping float64 `json:"clipping,omitzero"`

	// Size counts the trained weights. Weights and Grad hold x and g at its SamplePlaces, on every step of an Optimizer
	// that is Measured.
	Size    int64  `json:"size,omitzero"`
	Weights Floats `json:"weights,omitzero"`
	Grad    Floats `json:"grad,omitzero"`
	// OtherWeights says that the trained weights are not those of the step before, as after a swap of frozen layers.
	OtherWeights bool `json:"other_weights,omitzero"`
}

// SamplePlaces lists, in rising order, where a Raw samples so many weights that are laid end to end.
func SamplePlaces(size int64) []int64 { return response.Places(size) }

// Floats is a list of numbers. In JSON it may also be base64 of little-endian float32 values, which is far quicker.
type Floats []float64

// UnmarshalJSON reads either form.
func (f *Floats) UnmarshalJSON(data []byte) error {
	if data[0] != '"' {
		return json.Unmarshal(data, (*[]float64)(f))
	}
	var packed []byte
	if err := json.Unmarshal(data, &packed); err != nil || len(packed)%4 != 0 {
		return errors.New("a string of numbers must be base64 of float32 values")
	}
	*f = make(Floats, len(packed)/4)
	for i := range *f {
		(*f)[i] = float64(math.Float32frombits(binary.LittleEndian.Uint32(packed[4*i:])))
	}
	return nil
}

func (o *Observation) validateRaw() error {
	r, opt := &o.Raw, &o.Optimizer
	switch count := response.Count(r.Size); {
	case r.Clipping < 0:
		return fmt.Errorf("clipping is %g; it cannot be negative", r.Clipping)
	case r.Size != 0 && !opt.Measured:
		return errors.New("a sample of the weights is for an optimizer that is measured")
	case len(r.Weights) != count || len(r.Grad) != count:
		return fmt.Errorf("the sample has %d weights and %d gradients; a size of %d needs %d of each", len(r.Weights), len(r.Grad), r.Size, count)
	case opt.Measured && r.Size == 0 && opt.SteadyGain == 0 && opt.TrialStep == 0 && o.isFinite():
		return errors.New("an optimizer that is measured needs a sample of the weights and the gradient")
	}
	return nil
}

const (
	// clippingMemory is the number of steps over which the usual clipping factor is taken.
	clippingMemory = 8
	// A factor within rounding of 1 comes from two sums over the same gradient.
	rounding = 1e-4
)

// clipping follows the factor by which the loop shrinks its gradient.
type clipping struct {
	LogUsual float64 `json:"log_usual"`
	Count    int     `json:"count"`
}

// convert treats the usual factor c as the preconditioner 1/c of the loss's own gradient.
func (c *clipping) convert(o *Observation) {
	latest := o.Raw.Clipping
	if !(math.Abs(latest-1) > rounding && latest > 1/MaxMagnitude && latest < MaxMagnitude) {
		latest = 1
	}
	if c.Count = min(c.Count+1, clippingMemory); latest == 1 && c.LogUsual == 0 {
		return
	}
	if c.LogUsual += (math.Log(latest) - c.LogUsual) / float64(c.Count); math.Abs(c.LogUsual) < rounding {
		c.LogUsual = 0
	}
	o.scaleParts(latest * latest)
	if c.LogUsual != 0 {
		usual := math.Exp(c.LogUsual)
		o.changeMetric(1/usual, 1/usual)
	}
}

// An optimizer whose alignment is this or more counts as SGD with some momentum.
const aligned = 0.98

// measureOptimizer describes the optimizer by what it has been seen to do, and scales the gradients' norms to match.
func (c *Chain) measureOptimizer(o *Observation) {
	if o.Raw.Size == 0 {
		return
	}
	if c.response == nil {
		c.response = &response.Meter{}
	}
	if o.Raw.OtherWeights {
		c.response.Tracks = nil
	}
	found := c.response.Observe(o.Raw.Size, o.Raw.Weights, o.Raw.Grad)
	o.Optimizer = Optimizer{Measured: true, SteadyGain: found.Steady, AlternatingGain: found.Alternating, TrialStep: found.Trial}
	switch {
	case found.Steady == 0:
		o.Optimizer.Preconditioned, o.Probe = true, Probe{}
		o.MetricGradNormSq, o.PartNormSq, o.GradVariance = Value{}, Value{}, Value{}
	case found.Alignment < aligned:
		o.changeMetric(found.Alignment, 1)
	}
}

// changeMetric multiplies the squared norms of gradients and of distances.
func (o *Observation) changeMetric(gradients, distances float64) {
	o.MetricGradNormSq, o.Optimizer.Preconditioned = o.SecondMoment().times(gradients), true
	o.scaleParts(gradients)
	o.DistanceSq, o.WeightNormSq = o.DistanceSq.times(distances), o.WeightNormSq.times(distances)
	o.Probe.StepNormSq *= distances
}

func (o *Observation) scaleParts(factor float64) {
	o.PartNormSq, o.GradVariance = o.PartNormSq.times(factor), o.GradVariance.times(factor)
	o.Probe.Cross, o.Probe.DifferenceSq = o.Probe.Cross.times(factor), o.Probe.DifferenceSq.times(factor)
}
