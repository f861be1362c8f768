package run

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/gofrs/flock"
	"github.com/natefinch/atomic"

	"github.com/estune/estune/pkg/report"
	"github.com/estune/estune/pkg/runlog"
)

// The files of a run's folder.
const (
	LogFile     = runlog.FileName
	SummaryFile = "summary.json"
	ReportFile  = "report.html"

	checkpointFile = "checkpoint.zip"
	previousFile   = "checkpoint.previous.zip"
	lockFile       = ".lock"
	partialSuffix  = ".partial"
)

// Folder is an output folder that this process alone is writing.
type Folder struct {
	Path string
	lock *flock.Flock
}

// Claim creates and locks the folder at path. If path is empty, the folder is the next numbered one in parent.
func Claim(path, parent string) (*Folder, error) {
	var err error
	if path == "" {
		path, err = makeNumbered(parent)
	} else {
		err = os.MkdirAll(path, 0o755)
	}
	if err != nil {
		return nil, fmt.Errorf("making the output folder: %w", err)
	}
	folder := &Folder{Path: path, lock: flock.New(filepath.Join(path, lockFile))}
	switch locked, err := folder.lock.TryLock(); {
	case err != nil:
		return nil, fmt.Errorf("locking the output folder: %w", err)
	case !locked:
		return nil, fmt.Errorf("another run is writing into %s; wait for it, or choose another --out", path)
	}
	return folder, nil
}

func numbered(parent string, number int) string {
	return filepath.Join(parent, fmt.Sprintf("%03d", number))
}

// Latest returns the last numbered folder in parent, or "" if there is none.
func Latest(parent string) string {
	if number := lastNumber(parent); number > 0 {
		return numbered(parent, number)
	}
	return ""
}

func lastNumber(parent string) (last int) {
	entries, _ := os.ReadDir(parent) // a missing folder has none
	for _, entry := range entries {
		if number, err := strconv.Atoi(entry.Name()); err == nil && entry.Name() == numbered("", number) {
			last = max(last, number)
		}
	}
	return last
}

func makeNumbered(parent string) (string, error) {
	if err := os.MkdirAll(parent, 0o755); err != nil {
		return "", err
	}
	// Mkdir fails for all but one of the runs that start together.
	for number := lastNumber(parent) + 1; ; number++ {
		if err := os.Mkdir(numbered(parent, number), 0o755); !errors.Is(err, fs.ErrExist) {
			return numbered(parent, number), err
		}
	}
}

// Release lets other processes write into the folder. The system does that too when a process dies.
func (f *Folder) Release() error { return f.lock.Unlock() }

// File is the path of a file in the folder.
func (f *Folder) File(name string) string { return filepath.Join(f.Path, name) }

// Holds returns the first of the names that is in the folder, or "".
func (f *Folder) Holds(names ...string) string {
	for _, name := range names {
		if _, err := os.Lstat(f.File(name)); err == nil {
			return name
		}
	}
	return ""
}

// RefuseUsed returns an error if the folder has the files of a run, or any of the others.
func (f *Folder) RefuseUsed(others ...string) error {
	if name := f.Holds(append(others, LogFile, checkpointFile, previousFile, SummaryFile, ReportFile)...); name != "" {
		return fmt.Errorf("%s already holds a run (%s); go on with --resume, or choose another --out", f.Path, name)
	}
	return nil
}

// Write replaces a file, which is never seen half written.
func (f *Folder) Write(name string, content func(io.Writer) error) error {
	return f.replace(name, "", content)
}

// writeReport writes the report of the given logs.
func (f *Folder) writeReport(logs ...string) error {
	return report.WriteFile(f.File(ReportFile), logs...)
}

// WriteJSON writes a value for people and programs to read.
func (f *Folder) WriteJSON(name string, value any) error {
	return f.Write(name, func(w io.Writer) error {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	})
}

// replace keeps what the file held under the name backup, if that is given.
func (f *Folder) replace(name, backup string, content func(io.Writer) error) error {
	partial := f.File(name + partialSuffix)
	defer os.Remove(partial)
	err := writeDurably(partial, content)
	if err == nil && backup != "" && f.Holds(name) != "" {
		err = atomic.ReplaceFile(f.File(name), f.File(backup))
	}
	if err == nil {
		err = atomic.ReplaceFile(partial, f.File(name))
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", f.File(name), err)
	}
	if dir, err := os.Open(f.Path); err == nil {
		_ = dir.Sync() // makes the new name durable, where folders can be synced
		dir.Close()
	}
	return nil
}

func writeDurably(path string, content func(io.Writer) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(file, 1<<16)
	if err = content(buffered); err == nil {
		err = buffered.Flush()
	}
	if err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}
