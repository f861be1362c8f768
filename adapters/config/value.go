package config

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/token"

	"github.com/estune/estune/pkg/settings"
)

var (
	decimalNumber = regexp.MustCompile(`^[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d+)?$`)
	// groupedNumber may have a decimal comma or a thousands separator.
	groupedNumber = regexp.MustCompile(`^[+-]?[1-9]\d{0,2}(,\d{3})+(\D|$)`)
)

// withDecimalPoint rewrites a decimal comma that can be nothing else.
func withDecimalPoint(text string) string {
	if groupedNumber.MatchString(text) {
		return text
	}
	return strings.Replace(text, ",", ".", 1)
}

func parseNumber(text string) (float64, bool) {
	x, err := strconv.ParseFloat(strings.ReplaceAll(text, "_", ""), 64)
	return x, err == nil && decimalNumber.MatchString(text)
}

// as reads the value for a setting, as what encoding/json should write.
func (n node) as(s settings.Setting) (any, error) {
	switch s.Kind {
	case settings.Number, settings.Integer:
		return n.asNumber(s)
	case settings.Boolean:
		switch strings.ToLower(n.text()) {
		case "true", "yes", "on":
			return true, nil
		case "false", "no", "off":
			return false, nil
		}
		return nil, n.errorf("%s is %s; it must be true or false", s.Name, n)
	case settings.Text, settings.Choice:
		if !n.isScalar() {
			return nil, n.errorf("%s is %s; it must be text", s.Name, n)
		}
		if s.Kind == settings.Choice {
			return strings.ToLower(n.text()), nil
		}
		return n.text(), nil
	}
	return n.asJSON(), nil
}

func (n node) asNumber(s settings.Setting) (any, error) {
	text := strings.TrimSpace(n.text())
	x, ok := parseNumber(withDecimalPoint(text))
	switch {
	case groupedNumber.MatchString(text):
		return nil, n.errorf("%s is %s, where a comma may be a decimal mark or a thousands separator; use a decimal point and no separator", s.Name, n)
	case !ok:
		return nil, n.errorf("%s is %s; it must be a finite number", s.Name, n)
	case s.Kind == settings.Number:
		return x, nil
	}
	if whole, err := strconv.ParseInt(text, 10, 64); err == nil {
		return whole, nil
	}
	// 1.000 is a thousand in much of the world.
	if _, fraction, _ := strings.Cut(text, "."); x != math.Trunc(x) || math.Abs(x) > 1<<53 || fraction == "000" {
		return nil, n.errorf("%s is %s; it must be a whole number, in digits alone", s.Name, n)
	}
	return int64(x), nil
}

// asJSON reads a value of no stated type by its looks.
func (n node) asJSON() any {
	switch {
	case n.isEmpty():
		return nil
	case n.is(ast.SequenceType):
		items := []any{}
		for _, item := range n.asList() {
			items = append(items, item.asJSON())
		}
		return items
	case n.is(ast.MappingType):
		object := map[string]any{}
		for _, e := range n.entries() {
			object[e.key.text()] = e.value.asJSON()
		}
		return object
	case n.is(ast.LiteralType), n.GetToken().Indicator == token.QuotedScalarIndicator:
		return n.text()
	}
	if whole, err := strconv.ParseInt(n.text(), 10, 64); err == nil {
		return whole
	}
	if x, ok := parseNumber(n.text()); ok {
		return x
	}
	if word := strings.ToLower(n.text()); word == "true" || word == "false" {
		return word == "true"
	}
	return n.text()
}
