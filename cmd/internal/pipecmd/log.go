package pipecmd

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/rs/zerolog"
)

// logFile holds a step's events back until its reply has gone. A log that fails never stops the run.
type logFile struct {
	logger  zerolog.Logger
	file    *os.File
	buffer  *bufio.Writer
	stderr  io.Writer
	failure error
}

// openLog adds to the file, so that neither a resumed nor a repeated run destroys what is there.
func openLog(path string, stderr io.Writer) (*logFile, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return nil, fmt.Errorf("opening the log: %w", err)
	}
	l := &logFile{file: file, buffer: bufio.NewWriterSize(file, 64<<10), stderr: stderr}
	l.logger = zerolog.New(l).With().Timestamp().Logger()
	last := []byte{'\n'}
	if info, err := file.Stat(); err == nil && info.Size() > 0 {
		_, _ = file.ReadAt(last, info.Size()-1)
	}
	if last[0] != '\n' {
		_ = l.buffer.WriteByte('\n') // A killed run left half a line.
	}
	return l, nil
}

// Write leaves errors to flush, as the buffer remembers them and zerolog would print one for every event.
func (l *logFile) Write(p []byte) (int, error) {
	_, _ = l.buffer.Write(p)
	return len(p), nil
}

func (l *logFile) flush() {
	if err := l.buffer.Flush(); err != nil && l.failure == nil {
		l.failure = fmt.Errorf("the log is incomplete: %w", err)
		fmt.Fprintf(l.stderr, "estune: %v; the run goes on without it\n", l.failure)
	}
}

func (l *logFile) Close() error {
	l.flush()
	return errors.Join(l.failure, l.file.Close())
}
