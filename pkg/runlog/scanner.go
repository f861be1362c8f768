package runlog

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"iter"
	"math"
	"math/bits"
	"strconv"

	"github.com/estune/estune/pkg/chain"
)

// scanner walks one line of JSON without allocating, which is what lets a million steps be read in seconds. After
// the first fault it is failed and stays at the end of the text.
type scanner struct {
	text   []byte
	at     int
	failed bool
	// plain says that the text is known to have no backslash.
	plain bool
}

func (s *scanner) fail() { s.at, s.failed = len(s.text), true }

// peek returns the next byte that is not a space, or 0 at the end.
func (s *scanner) peek() byte {
	for ; s.at < len(s.text); s.at++ {
		if c := s.text[s.at]; c != ' ' && c != '\t' {
			return c
		}
	}
	return 0
}

func (s *scanner) accept(c byte) bool {
	if s.peek() != c {
		return false
	}
	s.at++
	return true
}

func (s *scanner) expect(c byte) {
	if !s.accept(c) {
		s.fail()
	}
}

// members yields the keys of an object. The caller reads each key's value.
func (s *scanner) members() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for more := s.open('{', '}'); more; more = s.more('}') {
			key := s.unquoted()
			if s.expect(':'); s.failed || !yield(key) {
				return
			}
		}
	}
}

// open enters an object or a list, and reports whether it has an element.
func (s *scanner) open(opener, closer byte) bool {
	s.expect(opener)
	return !s.failed && !s.accept(closer)
}

// more reports whether another element follows.
func (s *scanner) more(closer byte) bool {
	if s.accept(',') {
		return true
	}
	s.expect(closer)
	return false
}

// quoted returns a string with its quotes, and whether it has escapes.
func (s *scanner) quoted() (raw []byte, escaped bool) {
	s.expect('"')
	if s.plain && !s.failed {
		if n := bytes.IndexByte(s.text[s.at:], '"'); n >= 0 {
			raw, s.at = s.text[s.at-1:s.at+n+1], s.at+n+1
			return raw, false
		}
	}
	for i := s.at; i < len(s.text); i++ {
		switch s.text[i] {
		case '\\':
			escaped = true
			i++
		case '"':
			raw, s.at = s.text[s.at-1:i+1], i+1
			return raw, escaped
		}
	}
	s.fail()
	return nil, false
}

func (s *scanner) unquoted() []byte {
	raw, escaped := s.quoted()
	if s.failed {
		return nil
	}
	if !escaped {
		return raw[1 : len(raw)-1]
	}
	var text string
	if json.Unmarshal(raw, &text) != nil {
		s.fail()
	}
	return []byte(text)
}

// string returns the next string. Most repeat from step to step, so it reuses previous where that is equal.
func (s *scanner) string(previous string) string {
	if text := s.unquoted(); string(text) != previous {
		return string(text)
	}
	return previous
}

var endsWord = [256]bool{',': true, '}': true, ']': true, ' ': true, '\t': true, '"': true, '{': true, '[': true}

// word returns a number, true, false or null.
func (s *scanner) word() []byte {
	s.peek()
	start, end := s.at, s.at
	// Digits, the point and the minus sign lie in 0x2d to 0x3f, where no byte ends a word. They are passed 8 at a time.
	const ones = 0x0101010101010101
	for end+8 <= len(s.text) {
		eight := binary.LittleEndian.Uint64(s.text[end:])
		if others := (eight | eight<<1 | ^(eight + (0x80-0x2d)*ones)) & (0x80 * ones); others != 0 {
			end += bits.TrailingZeros64(others) / 8
			break
		}
		end += 8
	}
	for end < len(s.text) && !endsWord[s.text[end]] {
		end++
	}
	if s.at = end; end == start {
		s.fail()
	}
	return s.text[start:end]
}

// value returns the next value as it is written. It counts brackets, so depth costs it nothing.
func (s *scanner) value() []byte {
	if c := s.peek(); !endsWord[c] {
		return s.word()
	}
	start := s.at
	for depth := 0; !s.failed; {
		switch c := s.peek(); {
		case c == '"':
			s.quoted()
		case c == '{' || c == '[':
			depth++
			s.at++
		case depth > 0 && (c == '}' || c == ']'):
			depth--
			s.at++
		case depth > 0 && c == ',':
			s.at++
		default:
			s.word()
		}
		if depth == 0 {
			break
		}
	}
	return s.text[start:s.at]
}

func (s *scanner) float() float64 { return s.asFloat(s.word()) }

func (s *scanner) asFloat(word []byte) float64 {
	x, err := strconv.ParseFloat(string(word), 64)
	if err != nil || !(math.Abs(x) <= math.MaxFloat64) {
		s.fail()
		return 0
	}
	return x
}

func (s *scanner) optional() chain.Value {
	if s.peek() == 'n' && bytes.HasPrefix(s.text[s.at:], []byte("null")) {
		s.word()
		return chain.Value{}
	}
	return chain.Known(s.float())
}

// count reads a whole number that is not negative, also when a data-frame library has rewritten it as 32.0.
func (s *scanner) count() int64 {
	n, err := strconv.ParseInt(string(bytes.TrimSuffix(s.word(), []byte(".0"))), 10, 64)
	if err != nil || n < 0 {
		s.fail()
		return 0
	}
	return n
}

func (s *scanner) bool() bool {
	word := s.word()
	if string(word) != "true" && string(word) != "false" {
		s.fail()
	}
	return string(word) == "true"
}
