package chain

import (
	"reflect"
	"strings"
	"unsafe"
)

// numericField is where an Observation holds a number. Reflection finds it once, as it is too slow for every step.
type numericField struct {
	name   string
	offset uintptr
	kind   reflect.Kind
	// check is the field's tag, and within that of the outermost field that holds it.
	check, within string
}

func (f *numericField) of(o *Observation) float64 {
	switch at := unsafe.Add(unsafe.Pointer(o), f.offset); f.kind {
	case reflect.Int:
		return float64(*(*int)(at))
	case reflect.Int64:
		return float64(*(*int64)(at))
	default:
		return *(*float64)(at)
	}
}

// The fields of an Observation that its `check` tags put under each rule.
var skipsStep, dropsProbe, unsigned = func() (skipsStep, dropsProbe, unsigned []numericField) {
	for _, f := range numericFields(reflect.TypeFor[Observation]()) {
		if f.kind != reflect.Float64 || f.check == "square" {
			unsigned = append(unsigned, f)
		}
		switch {
		case f.kind != reflect.Float64 || f.within == "own":
		case f.within == "probe":
			dropsProbe = append(dropsProbe, f)
		default:
			skipsStep = append(skipsStep, f)
		}
	}
	return skipsStep, dropsProbe, unsigned
}()

func numericFields(t reflect.Type) (fields []numericField) {
	for field := range t.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		check := field.Tag.Get("check")
		switch kind := field.Type.Kind(); {
		case field.Type == reflect.TypeFor[Value]():
			fields = append(fields, numericField{name, field.Offset + unsafe.Offsetof(Value{}.number), reflect.Float64, check, check})
		case kind == reflect.Float64 || kind == reflect.Int || kind == reflect.Int64:
			fields = append(fields, numericField{name, field.Offset, kind, check, check})
		case kind == reflect.Struct:
			for _, inner := range numericFields(field.Type) {
				fields = append(fields, numericField{name + "." + inner.name, field.Offset + inner.offset, inner.kind, inner.check, check})
			}
		}
	}
	return fields
}

func (o *Observation) allUsable(fields []numericField) bool {
	for i := range fields {
		if !usable(fields[i].of(o)) {
			return false
		}
	}
	return true
}
