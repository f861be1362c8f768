package replay

import (
	"bufio"
	"errors"
	"fmt"
	"os"

	"github.com/estune/estune/pkg/runlog"
)

// RunFile replays the log at path, which may be a run's folder. If out is not empty, the replay's own log goes to a
// new file of that name, which is removed again after an error.
func RunFile(path, out string, o Options) (summary *Summary, err error) {
	path = runlog.Locate(path)
	log, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	if out != "" {
		if _, err := os.Lstat(out); err == nil {
			return nil, fmt.Errorf("%s exists, and a replay overwrites nothing; name a new file", out)
		}
		file, openErr := runlog.Open(out)
		if openErr != nil {
			return nil, openErr
		}
		buffer := bufio.NewWriterSize(file, 1<<16)
		o.Log, file.Warnings = buffer, nil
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
