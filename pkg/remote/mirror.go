package remote

import (
	"reflect"
	"strings"
	"sync"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
)

// mirror turns a type of package chain into its message, or back. Fields are matched by their Go names.
func mirror[To any](from any) To {
	var to To
	mirrorInto(&to, from)
	return to
}

// mirrorInto leaves alone what is zero in from.
func mirrorInto(to, from any) { convert(reflect.ValueOf(to).Elem(), reflect.ValueOf(from)) }

var (
	valueType  = reflect.TypeFor[chain.Value]()
	signalType = reflect.TypeFor[chain.Signal]()
)

func convert(to, from reflect.Value) {
	switch kind := to.Kind(); {
	case kind == reflect.Float64:
		to.SetFloat(from.Float())
	case from.IsZero():
	case to.CanInt():
		to.SetInt(from.Int())
	case to.CanUint():
		to.SetUint(from.Uint())
	case kind == reflect.Bool:
		to.SetBool(true)
	case kind == reflect.String:
		to.SetString(text(from.String()))
	case kind == reflect.Slice:
		to.Set(reflect.MakeSlice(to.Type(), from.Len(), from.Len()))
		for i := range from.Len() {
			convert(to.Index(i), from.Index(i))
		}
	case from.Type() == valueType:
		to.Set(reflect.ValueOf(encodeValue(*from.Addr().Interface().(*chain.Value))))
	case to.Type() == valueType:
		*to.Addr().Interface().(*chain.Value) = chain.Known(from.Elem().Float())
	case from.Type() == signalType:
		_, isLabel := from.Interface().(chain.Label)
		to.Set(reflect.ValueOf(&protocol.Signal{Name: from.Interface().(chain.Signal).Name(), IsLabel: isLabel}))
	case to.Type() == signalType:
		s := from.Interface().(*protocol.Signal)
		to.Set(reflect.ValueOf(newSignal(s.Name, s.IsLabel)))
	case kind == reflect.Pointer:
		to.Set(reflect.New(to.Type().Elem()))
		convert(to.Elem(), from)
	default:
		from = reflect.Indirect(from)
		for _, pair := range sharedFields(to.Type(), from.Type()) {
			convert(to.Field(pair[0]), from.Field(pair[1]))
		}
	}
}

// text makes s fit for protobuf, which refuses a whole message over one invalid byte.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

var sharedByTypes sync.Map

// sharedFields pairs the indices of the fields that two structs have under one name. Signals are not sent whole.
func sharedFields(to, from reflect.Type) (pairs [][2]int) {
	if known, ok := sharedByTypes.Load([2]reflect.Type{to, from}); ok {
		return known.([][2]int)
	}
	for field := range to.Fields() {
		other, ok := from.FieldByNameFunc(func(name string) bool { return strings.EqualFold(name, field.Name) })
		if ok && field.IsExported() && field.Name != "Signals" {
			pairs = append(pairs, [2]int{field.Index[0], other.Index[0]})
		}
	}
	sharedByTypes.Store([2]reflect.Type{to, from}, pairs)
	return pairs
}
