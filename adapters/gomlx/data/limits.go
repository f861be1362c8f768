package data

import (
	"errors"
	"fmt"
	"io"
)

// Limits on what is read. Data sets live in memory, and nothing is ever unpacked to disk.
const (
	maxImageBytes     = 2 << 30   // the pixels of one split; CIFAR-100 has 154 MB
	maxArchiveBytes   = 2 << 30   // an archive after expansion
	maxArchiveEntries = 10_000    // CIFAR-100's has 5
	maxExpansion      = 200       // expanded over compressed bytes; photographs have about 1.1
	maxTextBytes      = 256 << 20 // a text file
	maxVocabulary     = 1 << 14   // distinct characters of a text
	maxImageSide      = 512       // pixels
	maxFileBytes      = 64 << 20  // one picture's file
)

// errTooLarge marks input past a limit.
var errTooLarge = errors.New("past the limit")

// limited fails, where io.LimitReader would end quietly, once more than left bytes were read.
type limited struct {
	reader      io.Reader
	limit, left int64
}

func limit(r io.Reader, bytes int64) io.Reader { return &limited{reader: r, limit: bytes, left: bytes} }

func (l *limited) Read(p []byte) (int, error) {
	n, err := l.reader.Read(p)
	if l.left -= int64(n); l.left < 0 {
		return 0, fmt.Errorf("it expands %w of %d bytes", errTooLarge, l.limit)
	}
	return n, err
}

// expansionLimit is how far compressed data of this size may expand.
func expansionLimit(compressed int64) int64 {
	return min(maxArchiveBytes, 1<<20+maxExpansion*min(compressed, maxArchiveBytes))
}

// readFailure names the usual cause of an early end.
func readFailure(name string, err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return fmt.Errorf("%s is cut off; copy or download it again", name)
	}
	return fmt.Errorf("%s: %w", name, err)
}
