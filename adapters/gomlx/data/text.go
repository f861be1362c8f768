package data

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/norm"
)

// defaultContext is how many characters a sample of a text has.
const defaultContext = 64

// Text is a run of characters, cut into samples of Context characters whose labels are the characters that follow.
type Text struct {
	// Tokens are the characters, as indices into the sorted alphabet of the whole text.
	Tokens []int32
	// Context may be changed before use.
	Context int
}

// Len counts the samples, which do not overlap.
func (t *Text) Len() int { return (len(t.Tokens) - 1) / t.Context }

// Batch returns int32 inputs [batch, context] and labels [batch, context, 1]. A view moves its sample on by less than
// the context, so that training sees each character in every position.
func (t *Text) Batch(indices []int, views []uint64) train.Batch {
	inputs, labels := make([]int32, 0, len(indices)*t.Context), make([]int32, 0, len(indices)*t.Context)
	for j, i := range indices {
		start := i * t.Context
		if views != nil {
			start = min(start+int(views[j]%uint64(t.Context)), len(t.Tokens)-1-t.Context)
		}
		inputs = append(inputs, t.Tokens[start:][:t.Context]...)
		labels = append(labels, t.Tokens[start+1:][:t.Context]...)
	}
	return train.Batch{
		Inputs: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(inputs, len(indices), t.Context)},
		Labels: []*tensors.Tensor{tensors.FromFlatDataAndDimensions(labels, len(indices), t.Context, 1)},
	}
}

// Checksum covers the tokens.
func (t *Text) Checksum() uint32 { return checksum(0, t.Tokens) }

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// readText makes a set of characters from UTF-8, or UTF-16 with a byte order mark. Its last tenth is the test split.
func readText(name string, r io.Reader) (*Set, error) {
	decoded, err := io.ReadAll(transform.NewReader(limit(r, maxTextBytes), unicode.BOMOverride(encoding.UTF8Validator)))
	if errors.Is(err, encoding.ErrInvalidUTF8) || slices.Contains(decoded, 0) {
		return nil, errors.New("it is neither UTF-8 text nor a .tar.gz archive; save a text as UTF-8")
	} else if err != nil {
		return nil, err
	}
	// Editors add and remove white space at the end.
	text := strings.TrimRight(lineEnds.Replace(norm.NFC.String(string(decoded))), " \t\n")

	const testShare = 10
	length := utf8.RuneCountInString(text)
	if least := testShare * (defaultContext + 1); length < least {
		return nil, fmt.Errorf("it has %d characters, and a text needs at least %d", length, least)
	}
	tokenOf := map[rune]int32{}
	for _, character := range text {
		tokenOf[character] = 0
	}
	if len(tokenOf) > maxVocabulary {
		return nil, fmt.Errorf("it has %d distinct characters, %w of %d", len(tokenOf), errTooLarge, maxVocabulary)
	}
	for token, character := range slices.Sorted(maps.Keys(tokenOf)) {
		tokenOf[character] = int32(token)
	}
	tokens := make([]int32, 0, length)
	for _, character := range text {
		tokens = append(tokens, tokenOf[character])
	}
	split := length - length/testShare
	return &Set{
		Name:    name,
		Train:   &Text{Tokens: tokens[:split], Context: defaultContext},
		Test:    &Text{Tokens: tokens[split:], Context: defaultContext},
		Classes: len(tokenOf),
	}, nil
}
