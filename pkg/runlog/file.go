package runlog

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/rs/zerolog"
)

// FileName is the log's name in a run's folder.
const FileName = "run.jsonl"

// Locate returns the path of the log in a run's folder, and any other path as it is.
func Locate(path string) string {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return filepath.Join(path, FileName)
	}
	return path
}

// File is a log on disk. Each event is written at once, so a crash loses none. A failure to write never stops a run:
// it ends the log, and Err and Close return it.
type File struct {
	// Logger writes to the file, with times.
	Logger *zerolog.Logger
	// Warnings is told of a failure, once. Open sets it to standard error, and nil turns it off.
	Warnings io.Writer

	file    *os.File
	mutex   sync.Mutex
	failure error
}

// Open adds to the log at path, so that neither a resumed nor a repeated run destroys what is there.
func Open(path string) (*File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return nil, fmt.Errorf("opening the log: %w", err)
	}
	f := &File{Warnings: os.Stderr, file: file}
	f.Logger = new(zerolog.New(f).With().Timestamp().Logger())
	last := []byte{'\n'}
	if info, err := file.Stat(); err == nil && info.Size() > 0 {
		_, _ = file.ReadAt(last, info.Size()-1)
	}
	if last[0] != '\n' {
		_, _ = f.Write([]byte{'\n'}) // A killed run left half a line.
	}
	return f, nil
}

// Write returns no error, as zerolog would print one for every event.
func (f *File) Write(events []byte) (int, error) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.failure != nil {
		return len(events), nil
	}
	if _, err := f.file.Write(events); err != nil {
		if f.failure = fmt.Errorf("the log is incomplete: %w", err); f.Warnings != nil {
			fmt.Fprintf(f.Warnings, "estune: %v; the run goes on without it\n", f.failure)
		}
	}
	return len(events), nil
}

// Err returns the failure to write, if there has been one.
func (f *File) Err() error {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	return f.failure
}

// Sync puts all that was written on the disk, and returns the log's size.
func (f *File) Sync() (size int64, err error) {
	size, err = f.file.Seek(0, io.SeekEnd)
	return size, errors.Join(f.Err(), err, f.file.Sync())
}

// Close closes the file.
func (f *File) Close() error { return errors.Join(f.Err(), f.file.Close()) }
