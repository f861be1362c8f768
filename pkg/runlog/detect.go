package runlog

import (
	"bufio"
	"bytes"
	"errors"
	"io"
)

// detectSize is how far into a file Detect looks.
const detectSize = 1 << 20

// Detect reports whether r holds a log, and returns a reader of all that r held.
func Detect(r io.Reader) (all io.Reader, isLog bool) {
	buffered := bufio.NewReaderSize(r, detectSize)
	head, _ := buffered.Peek(detectSize) // An error comes up again when the file is read.
	for record, err := range NewReader(bytes.NewReader(head)).All() {
		if errors.As(err, new(laterFormat)) || record.Start != nil || record.Step != nil || record.Measurement != nil {
			return buffered, true
		}
	}
	return buffered, false
}
