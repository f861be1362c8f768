package config

import (
	"errors"
	"fmt"
	"strings"
)

type nodeKind int

const (
	emptyNode nodeKind = iota
	scalarNode
	listNode
	mapNode
)

// node is a value of the file with its place, after aliases have been expanded. A nil node is empty.
type node struct {
	line, column int
	kind         nodeKind
	// text is a scalar as it was typed; the setting that it is for decides how it is read.
	text     string
	isQuoted bool
	items    []*node
	entries  []entry
}

type entry struct{ key, value *node }

func (n *node) isEmpty() bool { return n == nil || n.kind == emptyNode }

// String shows the value in a message.
func (n *node) String() string {
	switch n.kind {
	case listNode:
		return "a list"
	case mapNode:
		return "a set of keys"
	}
	return fmt.Sprintf("%.60q", n.text)
}

// asList takes a single value as a list of one.
func (n *node) asList() []*node {
	if n.kind == listNode {
		return n.items
	}
	return []*node{n}
}

// fields returns a map's entries under their proper names, and refuses any other key.
func (n *node) fields(what string, names []string) (map[string]entry, error) {
	if n.isEmpty() {
		return nil, nil
	}
	if n.kind != mapNode {
		return nil, n.errorf("expected `%s: value`, with a space after the colon, but found %s", what, n)
	}
	fields := map[string]entry{}
	for _, e := range n.entries {
		if e.value.isEmpty() && e.key.text != "" && strings.Trim(e.key.text, "0123456789") == "" {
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

func oneOf[T ~string](n *node, what string, names []T) (T, error) {
	name, ok := find(n.text, names)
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
type placedError struct {
	line, column int
	cause        error
}

func (e *placedError) Error() string { return fmt.Sprintf("%d:%d: %v", e.line, e.column, e.cause) }
func (e *placedError) Unwrap() error { return e.cause }

func (n *node) errorf(format string, args ...any) error {
	return &placedError{line: n.line, column: n.column, cause: fmt.Errorf(format, args...)}
}

// locate puts the file's path before an error, in the form that editors follow.
func (f *File) locate(err error) error {
	if err == nil || f.path == "" {
		return err
	}
	if placed := new(placedError); errors.As(err, &placed) {
		return fmt.Errorf("%s:%w", f.path, err)
	}
	return fmt.Errorf("%s: %w", f.path, err)
}
