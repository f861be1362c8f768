package replay

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// RunFile replays the log at path, which may be a run's folder. If out is not empty, the replay's own log goes to a
// new file of that name, which is removed again after an error.
func RunFile(path, out string, o Options) (summary *Summary, err error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "run.jsonl")
	}
	log, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	if out != "" {
		file, openErr := os.OpenFile(out, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if errors.Is(openErr, fs.ErrExist) {
			return nil, fmt.Errorf("%s exists, and a replay overwrites nothing; name a new file", out)
		} else if openErr != nil {
			return nil, openErr
		}
		buffer := &heldError{Writer: bufio.NewWriterSize(file, 1<<16)}
		o.Log = buffer
		defer func() {
			if err = errors.Join(err, buffer.Flush(), file.Close()); err != nil {
				summary, _ = nil, os.Remove(out)
			}
		}()
	}
	if summary, err = Run(log, o); err != nil {
		return nil, fmt.Errorf("replaying %s: %w", path, err)
	}
	return summary, nil
}

// heldError leaves a failure to write for Flush to return once; zerolog would print it for every event.
type heldError struct{ *bufio.Writer }

func (w *heldError) Write(data []byte) (int, error) {
	_, _ = w.Writer.Write(data)
	return len(data), nil
}
