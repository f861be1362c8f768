package runlog

import (
	"reflect"
	"slices"
	"strings"
	"unsafe"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
)

// field is one of a struct's, as its json tag describes it. It is reached by its offset, as reflection on every step
// makes logging a third slower.
type field struct {
	name     string
	omitZero bool
	offset   uintptr
	of       reflect.Type
	// pointer is a nil pointer to the field's type, to switch on.
	pointer any
	inner   []field
}

var (
	observationFields = fieldsOf(reflect.TypeFor[chain.Observation](), "raw")
	noiseFields       = fieldsOf(reflect.TypeFor[chain.NoiseSample]())
	decisionFields    = fieldsOf(reflect.TypeFor[chain.Decision](), "step_size", "wanted_step_size", "batch_size")
)

func fieldsOf(t reflect.Type, except ...string) (fields []field) {
	if t.Kind() != reflect.Struct {
		return nil
	}
	for f := range t.Fields() {
		if name, options, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" && name != "-" && !slices.Contains(except, name) {
			pointer := reflect.Zero(reflect.PointerTo(f.Type)).Interface()
			fields = append(fields, field{name, options == "omitzero", f.Offset, f.Type, pointer, fieldsOf(f.Type)})
		}
	}
	return fields
}

func (f *field) in(owner unsafe.Pointer) reflect.Value {
	return reflect.NewAt(f.of, unsafe.Add(owner, f.offset))
}

// addFields adds those of the struct at owner to e, as encoding/json would write them.
func addFields(e *zerolog.Event, owner unsafe.Pointer, fields []field) *zerolog.Event {
	for i := range fields {
		f := &fields[i]
		switch at := unsafe.Add(owner, f.offset); f.pointer.(type) {
		case *float64:
			if x := *(*float64)(at); x != 0 || !f.omitZero {
				number(e, f.name, x)
			}
		case *chain.Value:
			if x, ok := (*chain.Value)(at).Get(); ok {
				number(e, f.name, x)
			}
		case *int:
			add(e.Int, f, at)
		case *int64:
			add(e.Int64, f, at)
		case *bool:
			add(e.Bool, f, at)
		case *string:
			add(e.Str, f, at)
		case *chain.Measure:
			e.Strs(f.name, measureNames(*(*chain.Measure)(at)))
		default:
			if v := f.in(owner).Elem(); f.omitZero && v.IsZero() {
				continue
			} else if f.inner == nil {
				e.Interface(f.name, v.Interface())
			} else {
				e.Dict(f.name, addFields(e.CreateDict(), at, f.inner))
			}
		}
	}
	return e
}

func add[T comparable](write func(string, T) *zerolog.Event, f *field, at unsafe.Pointer) {
	if x := *(*T)(at); x != *new(T) || !f.omitZero {
		write(f.name, x)
	}
}
