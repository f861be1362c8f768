package runlog

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrLineTooLong is wrapped by the error for a line over the limit.
var ErrLineTooLong = errors.New("too long")

const readSize = 64 << 10

// Lines reads text line by line in bounded memory. It takes UTF-8, or UTF-16 with a byte order mark, and lines that
// end in LF, CRLF or CR. It never waits for input beyond the line that it returns, so it suits a conversation.
type Lines struct {
	source   *bufio.Reader
	limit    int
	number   int
	joined   []byte
	afterCR  bool
	overlong bool
	ended    bool
}

// NewLines reads lines of at most limit bytes from r.
func NewLines(r io.Reader, limit int) *Lines {
	decoded := transform.NewReader(bufio.NewReaderSize(r, readSize), unicode.BOMOverride(transform.Nop))
	return &Lines{source: bufio.NewReader(decoded), limit: limit}
}

// Next returns the next line without its ending, valid until the next call, or io.EOF after the last. Blank lines are
// returned too. A line is refused as soon as it passes the limit, and reading may then go on from the line after it.
func (l *Lines) Next() ([]byte, error) {
	for l.overlong {
		if _, err := l.piece(); err != nil {
			return nil, err
		}
		l.overlong = !l.ended
	}
	l.joined = l.joined[:0]
	l.number++
	for {
		piece, err := l.piece()
		switch {
		case errors.Is(err, io.EOF) && len(l.joined) > 0:
			return l.joined, nil
		case err != nil:
			return nil, err
		case len(l.joined)+len(piece) > l.limit:
			l.overlong = !l.ended
			return nil, fmt.Errorf("line %d is %w: the limit is %d bytes", l.number, ErrLineTooLong, l.limit)
		case l.ended && len(l.joined) == 0:
			return piece, nil
		}
		if l.joined = append(l.joined, piece...); l.ended {
			return l.joined, nil
		}
	}
}

// Number is that of the latest line, from 1.
func (l *Lines) Number() int { return l.number }

// Ended reports whether the latest line had an ending. Only the last line can lack one, as when it was cut off.
func (l *Lines) Ended() bool { return l.ended }

// piece consumes the buffered text up to the next line ending.
func (l *Lines) piece() ([]byte, error) {
	l.ended = false
	if _, err := l.source.Peek(1); err != nil {
		return nil, err
	}
	buffered, _ := l.source.Peek(l.source.Buffered())
	rest := buffered
	if l.afterCR {
		rest, l.afterCR = bytes.TrimPrefix(rest, []byte("\n")), false
	}
	piece, _, ended := bytes.Cut(rest, []byte("\n"))
	piece, _, l.afterCR = bytes.Cut(piece, []byte("\r"))
	used := len(buffered) - len(rest) + len(piece)
	if l.ended = ended || l.afterCR; l.ended {
		used++
	}
	_, err := l.source.Discard(used)
	return piece, err
}
