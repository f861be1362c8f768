package config

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The limits on a file. A real one has a few dozen lines, four levels deep.
const (
	maxFileSize = 64 << 10
	maxDepth    = 32
	// maxValues counts keys and values, each alias as what it stands for.
	maxValues = 10_000
)

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// parse reads YAML.
func parse(source io.Reader) (root node, err error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(source, unicode.BOMOverride(unicode.UTF8.NewDecoder())), maxFileSize+1))
	if err != nil {
		return root, err
	}
	if len(data) > maxFileSize {
		return root, fmt.Errorf("the file is over the limit of %d KiB; is it a configuration?", maxFileSize>>10)
	}
	if slices.Contains(data, 0) {
		return root, errors.New("the file is not text; save it as UTF-8")
	}
	defer func() {
		if cause := recover(); cause != nil { // The YAML parser panics on some malformed input.
			root, err = node{}, fmt.Errorf("the file is not valid YAML: %v", cause)
		}
	}()
	text := lineEnds.Replace(string(data))
	tokens := lexer.Tokenize(text)
	if err := checkTokens(tokens); err != nil {
		return root, err
	}
	file, err := parser.Parse(tokens, 0)
	if syntax, ok := errors.AsType[yaml.Error](err); ok && syntax.GetToken() != nil {
		return root, syntaxError(text, syntax.GetToken(), syntax.GetMessage())
	} else if err != nil {
		return root, err
	}
	b := expander{anchors: map[string]anchor{}}
	for _, document := range file.Docs {
		if _, isDirective := document.Body.(*ast.DirectiveNode); isDirective || document.Body == nil {
			continue
		}
		if root.Node != nil {
			return root, errorAt(document.Body.GetToken(), "a second document starts here; a configuration is one")
		}
		if root.Node, err = b.expand(document.Body, 0); err != nil {
			return root, err
		}
	}
	return root, nil
}

// syntaxError quotes the line, which shows a stray title, or a space that only looks like one.
func syntaxError(text string, place *token.Token, message string) error {
	lines := strings.Split(text, "\n")
	line := lines[min(max(place.Position.Line, 1), len(lines))-1]
	if strings.ContainsRune(line, '\u00a0') {
		message = "it has a non-breaking space where a plain one belongs"
	}
	return errorAt(place, "not valid YAML: %s; the line is %.80q", message, line)
}

func tooDeep(t *token.Token) error {
	return errorAt(t, "the nesting is over the limit of %d levels", maxDepth)
}

func tooMany(t *token.Token) error {
	return errorAt(t, "the file is over the limit of %d keys and values, counting what aliases stand for", maxValues)
}

// checkTokens applies the limits before the parser, whose time grows with the square of depth and of length.
func checkTokens(tokens token.Tokens) error {
	var brackets, onLine, line, entries int
	for _, t := range tokens {
		if t.Position.Line != line {
			line, onLine = t.Position.Line, 0
		}
		switch t.Type {
		case token.SequenceStartType, token.MappingStartType:
			brackets++
		case token.SequenceEndType, token.MappingEndType:
			brackets = max(0, brackets-1)
		case token.SequenceEntryType, token.MappingKeyType, token.MappingValueType:
			if entries++; brackets == 0 {
				onLine++
			}
		}
		if brackets+onLine > maxDepth {
			return tooDeep(t)
		}
		if entries > maxValues/2 {
			return tooMany(t)
		}
	}
	return nil
}

// anchor is a node that aliases may repeat, with the number of nodes in it.
type anchor struct {
	node ast.Node
	size int
}

type expander struct {
	anchors map[string]anchor
	size    int
}

// expand puts in the place of anchors, aliases and merges what they stand for, and refuses what is not read.
func (x *expander) expand(source ast.Node, depth int) (_ ast.Node, err error) {
	n := node{source}
	if x.size++; x.size > maxValues {
		return nil, tooMany(n.GetToken())
	} else if depth > maxDepth {
		return nil, tooDeep(n.GetToken())
	}
	switch source := source.(type) {
	case *ast.AnchorNode:
		before := x.size
		n.Node, err = x.expand(source.Value, depth+1)
		x.anchors[source.Name.GetToken().Value] = anchor{n.Node, x.size - before}
	case *ast.AliasNode:
		name := source.Value.GetToken().Value
		target, ok := x.anchors[name]
		if !ok {
			return nil, n.errorf("no anchor &%s comes before this alias", name)
		} else if x.size += target.size; x.size > maxValues {
			return nil, tooMany(n.GetToken())
		}
		n.Node = target.node
	case *ast.SequenceNode:
		for i := 0; i < len(source.Values) && err == nil; i++ {
			source.Values[i], err = x.expand(source.Values[i], depth+1)
		}
	case *ast.MappingNode:
		err = x.expandMap(source, depth)
	case *ast.TagNode:
		err = n.errorf("tags such as %s are not read; put text in quotes", n.GetToken().Value)
	case ast.ScalarNode:
		if strings.ContainsRune(n.text(), '\uFFFD') {
			err = n.errorf("%s is not in UTF-8; save the file as UTF-8", n)
		}
	default:
		err = n.errorf("a YAML %s is not read here", strings.ToLower(source.Type().String()))
	}
	return n.Node, err
}

func (x *expander) expandMap(mapping *ast.MappingNode, depth int) error {
	var own, inherited []*ast.MappingValueNode
	for _, pair := range mapping.Values {
		key, err := x.expand(pair.Key, depth+1)
		if err != nil {
			return err
		} else if pair.Value, err = x.expand(pair.Value, depth+1); err != nil {
			return err
		}
		if !pair.Key.IsMergeKey() {
			if scalar, ok := key.(ast.MapKeyNode); ok {
				pair.Key = scalar
			}
			own = append(own, pair)
			continue
		}
		for _, parent := range (node{pair.Value}).asList() {
			if !parent.is(ast.MappingType) {
				return node{key}.errorf("<< needs a set of keys to merge, but found %s", parent)
			}
			inherited = append(inherited, parent.Node.(*ast.MappingNode).Values...)
		}
	}
	if !mapping.IsFlowStyle {
		mapping.Start = mapping.Values[0].Key.GetToken() // Messages point here, and not at the first colon.
	}
	seen := map[string]ast.Node{}
	mapping.Values = nil
	for i, pair := range append(own, inherited...) {
		key := node{pair.Key}
		if first := seen[fold(key.text())]; first == nil {
			seen[fold(key.text())], mapping.Values = key, append(mapping.Values, pair)
		} else if i < len(own) {
			return key.errorf("the key %s is already given on line %d", key, first.GetToken().Position.Line)
		}
	}
	return nil
}
