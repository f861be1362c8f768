package run

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/estune/estune/pkg/runlog"
)

// flushEvery keeps the log fresh for someone who follows it.
const flushEvery = time.Second

// logFile is run.jsonl. A write that fails is reported by the next check, and not to the logger, which would only print it.
type logFile struct {
	file    *os.File
	buffer  *bufio.Writer
	size    int64
	err     error
	flushed time.Time
}

// openLog cuts the log back to its size at a checkpoint, as the steps after that will be taken again. A log that has
// lost its end keeps its whole lines.
func openLog(path string, size int64) (log *logFile, err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	if size, err = wholeLines(file, size); err == nil {
		err = file.Truncate(size)
	}
	if err == nil {
		_, err = file.Seek(size, io.SeekStart)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &logFile{file: file, buffer: bufio.NewWriterSize(file, 1<<16), size: size}, nil
}

// wholeLines is the size of the complete lines among the file's first bytes.
func wholeLines(file *os.File, bytesAtMost int64) (int64, error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	end := min(bytesAtMost, info.Size())
	tail := make([]byte, min(end, runlog.MaxLine))
	start := end - int64(len(tail))
	_, err = file.ReadAt(tail, start)
	return start + int64(bytes.LastIndexByte(tail, '\n')+1), err
}

func (l *logFile) Write(line []byte) (int, error) {
	if l.err == nil {
		_, l.err = l.buffer.Write(line)
		l.size += int64(len(line))
	}
	return len(line), nil
}

// check returns the first failure to write.
func (l *logFile) check() error {
	if l.err == nil && time.Since(l.flushed) >= flushEvery {
		l.err, l.flushed = l.buffer.Flush(), time.Now()
	}
	if l.err != nil {
		return fmt.Errorf("writing the log: %w", l.err)
	}
	return nil
}

// sync puts all that was written on the disk.
func (l *logFile) sync() error {
	if l.err == nil {
		l.err = l.buffer.Flush()
	}
	if l.err == nil {
		l.err = l.file.Sync()
	}
	return l.check()
}

// close leaves failures to sync, which a run that succeeds has called.
func (l *logFile) close() {
	_ = l.buffer.Flush()
	l.file.Close()
}
