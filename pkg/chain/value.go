package chain

import (
	"encoding/json"
	"math"
)

// Value is a number that may be unknown. The zero Value is unknown, which is not the same as 0.
type Value struct {
	number float64
	known  bool
}

// Known returns x as a Value.
func Known(x float64) Value { return Value{number: x, known: true} }

// Get returns the number and whether it is known.
func (v Value) Get() (float64, bool) { return v.number, v.known }

// Or returns the number, or fallback if it is unknown.
func (v Value) Or(fallback float64) float64 {
	if v.known {
		return v.number
	}
	return fallback
}

// IsKnown reports whether v holds a number.
func (v Value) IsKnown() bool { return v.known }

func (v Value) times(factor float64) Value { return Value{v.number * factor, v.known} }

// MarshalJSON writes the number, or null if it is unknown.
func (v Value) MarshalJSON() ([]byte, error) {
	if !v.known {
		return []byte("null"), nil
	}
	return json.Marshal(v.number)
}

// UnmarshalJSON reads a number or null.
func (v *Value) UnmarshalJSON(data []byte) error {
	*v = Value{}
	if string(data) == "null" {
		return nil
	}
	err := json.Unmarshal(data, &v.number)
	v.known = err == nil
	return err
}

// IsFinite reports whether x is neither NaN nor infinite.
func IsFinite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }

// MaxMagnitude bounds the measurements that plugins see, so that their sums and products stay finite.
const MaxMagnitude = 1e100

func usable(x float64) bool { return math.Abs(x) <= MaxMagnitude }
