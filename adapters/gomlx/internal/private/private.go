// Package private is the adapter's only use of reflection. It reaches what gomlx has and does not export. Its tests name
// each field that a new release of gomlx has moved.
package private

import (
	"fmt"
	"reflect"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/train/optimizer"
)

// field follows names through structs, pointers and interfaces. It panics if one is missing.
func field(of any, names ...string) reflect.Value {
	v := reflect.ValueOf(of)
	for _, name := range names {
		for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
			v = v.Elem()
		}
		if v.Kind() != reflect.Struct || !v.FieldByName(name).IsValid() {
			panic(fmt.Errorf("in this release of gomlx, %T has no field %s", of, name))
		}
		v = v.FieldByName(name)
	}
	return v
}

// at points to a field. It panics if that is missing or is no T.
func at[T any](of any, names ...string) *T {
	v := field(of, names...)
	if v.Type() != reflect.TypeFor[T]() {
		panic(fmt.Errorf("in this release of gomlx, the field %s of %T is a %s and not a %s", names[len(names)-1], of, v.Type(), reflect.TypeFor[T]()))
	}
	return (*T)(v.Addr().UnsafePointer())
}

// Setting reads one of an operation's static settings.
func Setting[T any](node *graph.Node, name string) T { return *at[T](node, "impl", "inputs", name) }

// HasOperand reports whether an operation was given an optional input.
func HasOperand(node *graph.Node, name string) bool {
	return !field(node, "impl", "inputs", name).IsNil()
}

// Decays reports whether SGD divides its rate by √step.
func Decays(sgd *optimizer.SGDConfig) bool { return *at[bool](sgd, "useDecay") }

// Adam holds the settings of one of gomlx's Adam family.
type Adam struct {
	Scope                 string
	Beta1, Beta2, Epsilon float64
	Adamax, RMSProp       bool
	// Backoff is the number of first steps that have a rate of 0.
	Backoff int
}

// AdamOf is nil for any other optimizer.
func AdamOf(opt optimizer.Interface) *Adam {
	if reflect.TypeOf(opt) != reflect.TypeOf(optimizer.Adam().Done()) {
		return nil
	}
	return &Adam{
		Backoff: *at[int](opt, "config", "backoffSteps"),
		Scope:   *at[string](opt, "config", "scopeName"),
		Beta1:   *at[float64](opt, "config", "beta1"), Beta2: *at[float64](opt, "config", "beta2"), Epsilon: *at[float64](opt, "config", "epsilon"),
		Adamax: *at[bool](opt, "config", "adamax"), RMSProp: *at[bool](opt, "config", "rmsProp"),
	}
}

// WithoutBackoff returns a copy of one of gomlx's Adam family that steps from the start.
func WithoutBackoff(adam optimizer.Interface) optimizer.Interface {
	config := **at[*optimizer.AdamConfig](adam, "config")
	return config.WithBackoffSteps(0).Done()
}

// WithoutMomentum returns a copy of one of gomlx's Adam family that leaves its first moment alone, and steps as with a β₁ of 0.
func WithoutMomentum(adam optimizer.Interface) optimizer.Interface {
	config := **at[*optimizer.AdamConfig](adam, "config")
	*at[bool](&config, "rmsProp") = true
	return config.Done()
}
