package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/token"
)

// node is a value of the file, after aliases have been expanded. The zero node is empty.
type node struct{ ast.Node }

type entry struct{ key, value node }

func (n node) is(kind ast.NodeType) bool { return n.Node != nil && n.Type() == kind }
func (n node) isEmpty() bool             { return n.Node == nil || n.is(ast.NullType) }
func (n node) isScalar() bool {
	return !n.isEmpty() && !n.is(ast.SequenceType) && !n.is(ast.MappingType)
}

// text is a scalar as it was typed; the setting that it is for decides how it is read.
func (n node) text() string {
	if literal, ok := n.Node.(*ast.LiteralNode); ok {
		return literal.Value.Value
	} else if n.isScalar() {
		return n.GetToken().Value
	}
	return ""
}

// String shows the value in a message.
func (n node) String() string {
	switch {
	case n.is(ast.SequenceType):
		return "a list"
	case n.is(ast.MappingType):
		return "a set of keys"
	}
	return fmt.Sprintf("%.60q", n.text())
}

// asList takes a single value as a list of one.
func (n node) asList() (items []node) {
	list, ok := n.Node.(*ast.SequenceNode)
	if !ok {
		return []node{n}
	}
	for _, item := range list.Values {
		items = append(items, node{item})
	}
	return items
}

func (n node) entries() (entries []entry) {
	if mapping, ok := n.Node.(*ast.MappingNode); ok {
		for _, pair := range mapping.Values {
			entries = append(entries, entry{node{pair.Key}, node{pair.Value}})
		}
	}
	return entries
}

// fields returns a map's entries under their proper names, and refuses any other key.
func (n node) fields(what string, names []string) (map[string]entry, error) {
	if n.isEmpty() {
		return nil, nil
	}
	if !n.is(ast.MappingType) {
		return nil, n.errorf("expected `%s: value`, with a space after the colon, but found %s", what, n)
	}
	fields := map[string]entry{}
	for _, e := range n.entries() {
		if e.value.isEmpty() && e.key.text() != "" && strings.Trim(e.key.text(), "0123456789") == "" {
			return nil, e.key.errorf("a decimal comma splits a number inside { }; write it with a point")
		}
		name, err := oneOf(e.key, what, names)
		if err != nil {
			return nil, err
		}
		fields[name] = e
	}
	return fields, nil
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "")

// fold drops what people vary when they type a name: max_factor, Max-Factor and maxFactor are one.
func fold(name string) string { return separators.Replace(strings.ToLower(name)) }

func find[T ~string](typed string, names []T) (T, bool) {
	for _, name := range names {
		if fold(string(name)) == fold(typed) {
			return name, true
		}
	}
	return "", false
}

func oneOf[T ~string](n node, what string, names []T) (T, error) {
	name, ok := find(n.text(), names)
	switch {
	case ok:
		return name, nil
	case len(names) == 0:
		return "", n.errorf("unknown %s %s; this plugin has none", what, n)
	}
	list := make([]string, len(names))
	for i, name := range names {
		list[i] = string(name)
	}
	return "", n.errorf("unknown %s %s; the %ss are %s", what, n, what, strings.Join(list, ", "))
}

// placedError is a fault at a line and column.
type placedError struct{ error }

func (e placedError) Unwrap() error { return e.error }

func errorAt(t *token.Token, format string, args ...any) error {
	return placedError{fmt.Errorf("%d:%d: %w", t.Position.Line, t.Position.Column, fmt.Errorf(format, args...))}
}

func (n node) errorf(format string, args ...any) error { return errorAt(n.GetToken(), format, args...) }

// locate puts the file's path before an error, in the form that editors follow.
func (f *File) locate(err error) error {
	if err == nil || f.path == "" {
		return err
	}
	if errors.As(err, new(placedError)) {
		return fmt.Errorf("%s:%w", f.path, err)
	}
	return fmt.Errorf("%s: %w", f.path, err)
}
