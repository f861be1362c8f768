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

// parse reads YAML into nodes.
func parse(source io.Reader) (root *node, err error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(source, unicode.BOMOverride(unicode.UTF8.NewDecoder())), maxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("the file is over the limit of %d KiB; is it a configuration?", maxFileSize>>10)
	}
	if slices.Contains(data, 0) {
		return nil, errors.New("the file is not text; save it as UTF-8")
	}
	defer func() {
		if cause := recover(); cause != nil { // The YAML parser panics on some malformed input.
			root, err = nil, fmt.Errorf("the file is not valid YAML: %v", cause)
		}
	}()
	text := lineEnds.Replace(string(data))
	tokens := lexer.Tokenize(text)
	if err := checkTokens(tokens); err != nil {
		return nil, err
	}
	file, err := parser.Parse(tokens, 0)
	if syntax, ok := errors.AsType[yaml.Error](err); ok && syntax.GetToken() != nil {
		return nil, syntaxError(text, at(syntax.GetToken()), syntax.GetMessage())
	} else if err != nil {
		return nil, err
	}
	b := builder{anchors: map[string]anchor{}}
	for _, document := range file.Docs {
		if _, isDirective := document.Body.(*ast.DirectiveNode); isDirective || document.Body == nil {
			continue
		}
		if root != nil {
			return nil, at(document.Body.GetToken()).errorf("a second document starts here; a configuration is one")
		}
		if root, err = b.build(document.Body, 0); err != nil {
			return nil, err
		}
	}
	return root, nil
}

// syntaxError quotes the line, which shows a stray title, or a space that only looks like one.
func syntaxError(text string, place *node, message string) error {
	lines := strings.Split(text, "\n")
	line := lines[min(max(place.line, 1), len(lines))-1]
	if strings.ContainsRune(line, '\u00a0') {
		message = "it has a non-breaking space where a plain one belongs"
	}
	return place.errorf("not valid YAML: %s; the line is %.80q", message, line)
}

func at(t *token.Token) *node { return &node{line: t.Position.Line, column: t.Position.Column} }

func (n *node) tooDeep() error {
	return n.errorf("the nesting is over the limit of %d levels", maxDepth)
}

func (n *node) tooMany() error {
	return n.errorf("the file is over the limit of %d keys and values, counting what aliases stand for", maxValues)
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
			return at(t).tooDeep()
		}
		if entries > maxValues/2 {
			return at(t).tooMany()
		}
	}
	return nil
}

// anchor is a node that aliases may repeat, with the number of nodes in it.
type anchor struct {
	node *node
	size int
}

type builder struct {
	anchors map[string]anchor
	size    int
}

func (b *builder) build(source ast.Node, depth int) (n *node, err error) {
	n = at(source.GetToken())
	if b.size++; b.size > maxValues {
		return nil, n.tooMany()
	}
	if depth > maxDepth {
		return nil, n.tooDeep()
	}
	switch source := source.(type) {
	case *ast.NullNode:
	case *ast.AnchorNode:
		before := b.size
		n, err = b.build(source.Value, depth+1)
		b.anchors[source.Name.GetToken().Value] = anchor{node: n, size: b.size - before}
	case *ast.AliasNode:
		name := source.Value.GetToken().Value
		target, ok := b.anchors[name]
		if !ok {
			return nil, n.errorf("no anchor &%s comes before this alias", name)
		}
		if b.size += target.size; b.size > maxValues {
			return nil, n.tooMany()
		}
		n = target.node
	case *ast.SequenceNode:
		n.kind, n.items = listNode, make([]*node, len(source.Values))
		for i := 0; i < len(n.items) && err == nil; i++ {
			n.items[i], err = b.build(source.Values[i], depth+1)
		}
	case *ast.MappingNode:
		err = b.fillMap(n, source, depth)
	case *ast.LiteralNode:
		n.kind, n.text, n.isQuoted = scalarNode, source.Value.Value, true
	case ast.ScalarNode:
		t := source.GetToken()
		n.kind, n.text, n.isQuoted = scalarNode, t.Value, t.Type == token.SingleQuoteType || t.Type == token.DoubleQuoteType
		if t.Type == token.TagType {
			err = n.errorf("tags such as %s are not read; put text in quotes", t.Value)
		}
	default:
		err = n.errorf("a YAML %s is not read here", strings.ToLower(source.Type().String()))
	}
	if err == nil && strings.ContainsRune(n.text, '\uFFFD') {
		err = n.errorf("%s is not in UTF-8; save the file as UTF-8", n)
	}
	return n, err
}

func (b *builder) fillMap(n *node, source *ast.MappingNode, depth int) error {
	n.kind = mapNode
	seen := map[string]*node{}
	var inherited []entry
	for i, pair := range source.Values {
		key, err := b.build(pair.Key, depth+1)
		if err != nil {
			return err
		}
		value, err := b.build(pair.Value, depth+1)
		if err != nil {
			return err
		}
		if i == 0 && !source.IsFlowStyle {
			n.line, n.column = key.line, key.column
		}
		if pair.Key.IsMergeKey() {
			for _, parent := range value.asList() {
				if parent.kind != mapNode {
					return key.errorf("<< needs a set of keys to merge, but found %s", parent)
				}
				inherited = append(inherited, parent.entries...)
			}
			continue
		}
		if first := seen[fold(key.text)]; first != nil {
			return key.errorf("the key %s is already given on line %d", key, first.line)
		}
		seen[fold(key.text)], n.entries = key, append(n.entries, entry{key, value})
	}
	for _, e := range inherited {
		if seen[fold(e.key.text)] == nil {
			seen[fold(e.key.text)], n.entries = e.key, append(n.entries, e)
		}
	}
	return nil
}
