// Package settings describes a plugin's settings from the struct that holds them, so that built-in and external plugins
// are listed and checked alike.
package settings

import (
	"encoding/json"
	"reflect"
	"strings"

	"github.com/estune/estune/pkg/chain"
)

// Kind is the type of a setting's value.
type Kind string

// The kinds. A Choice is one of a few lower-case words, and Any is any JSON value.
const (
	Number  Kind = "number"
	Integer Kind = "integer"
	Boolean Kind = "boolean"
	Text    Kind = "text"
	Choice  Kind = "choice"
	Any     Kind = "any"
)

// Setting is one setting of a plugin.
type Setting struct {
	Name string `json:"name"`
	Kind Kind   `json:"kind"`
	Doc  string `json:"doc"`
}

// Describe lists the fields that encoding/json would fill in a struct type, with their `doc` tags.
func Describe(t reflect.Type) []Setting {
	if t.Kind() != reflect.Struct {
		return nil
	}
	var list []Setting
	for _, field := range reflect.VisibleFields(t) {
		if name := Name(field); name != "" {
			list = append(list, Setting{Name: name, Kind: kindOf(field.Type), Doc: field.Tag.Get("doc")})
		}
	}
	return list
}

// Name is a field's name in JSON, or "" if it has none.
func Name(field reflect.StructField) string {
	name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
	switch {
	case !field.IsExported(), name == "-", field.Anonymous && name == "":
		return ""
	case name == "":
		return field.Name
	}
	return name
}

func kindOf(t reflect.Type) Kind {
	switch zero := reflect.Zero(t); {
	case t.Kind() == reflect.Pointer:
		return kindOf(t.Elem())
	case t == reflect.TypeFor[chain.Value]():
		return Number
	case reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()):
		return Any
	case zero.CanFloat():
		return Number
	case zero.CanInt(), zero.CanUint():
		return Integer
	case t.Kind() == reflect.Bool:
		return Boolean
	case t == reflect.TypeFor[string]():
		return Text
	case t.Kind() == reflect.String:
		return Choice
	}
	return Any
}
