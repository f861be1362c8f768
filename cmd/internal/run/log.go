package run

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/pkg/runlog"
)

// openLog goes on from the log's size at a checkpoint, as the steps after that will be taken again.
func (s *session) openLog(size int64, plan *config.File) error {
	path := s.folder.File(LogFile)
	kept, err := cutLog(path, size)
	if err != nil {
		return fmt.Errorf("opening the log: %w", err)
	}
	if s.log, err = runlog.Open(path); err != nil {
		return err
	}
	if s.log.Warnings, s.logTo.Writer = nil, s.log; kept < size {
		s.display.say(fmt.Sprintf("%s is shorter than it was at the checkpoint, so it will lack some steps", path))
	}
	if kept > 0 {
		return nil
	}
	description, err := plan.Record()
	if err != nil {
		return err
	}
	return runlog.Start{Name: filepath.Base(s.folder.Path), Settings: s.task.Settings.flags(), Chain: description}.Log(s.log.Logger)
}

// cutLog keeps the complete lines among a file's first bytes, and returns their size.
func cutLog(path string, bytesAtMost int64) (int64, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	end := min(bytesAtMost, info.Size())
	tail := make([]byte, min(end, runlog.MaxLine))
	start := end - int64(len(tail))
	if _, err := file.ReadAt(tail, start); err != nil {
		return 0, err
	}
	size := start + int64(bytes.LastIndexByte(tail, '\n')+1)
	return size, file.Truncate(size)
}
