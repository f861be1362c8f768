// Package report turns the logs of one run or several into one HTML file that needs nothing else to be viewed.
//
// Logs are streamed into a fixed number of buckets, each of which keeps its extremes. So memory and the file's size do
// not grow with the run, and a spike of one step still shows.
package report

import (
	"bytes"
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"html/template"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/natefinch/atomic"

	"github.com/estune/estune/pkg/runlog"
)

// maxRuns is the most runs in one report.
const maxRuns = 32

var errTooManyRuns = fmt.Errorf("a report takes at most %d runs", maxRuns)

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	styleSource string
)

// Report holds what its page needs of the runs read so far. The zero Report is empty.
type Report struct {
	// Title replaces the one made from the runs, and Preface is plain text that comes before the plots, line for line.
	Title, Preface string

	runs []*run
}

// WriteFile writes the report of the logs to path. A log is a file, or a run's folder.
func WriteFile(path string, logs ...string) error {
	var r Report
	if err := r.ReadFiles(logs...); err != nil {
		return err
	}
	return r.WriteFile(path)
}

// ReadFiles adds logs, each of which is a file or a run's folder.
func (r *Report) ReadFiles(logs ...string) error {
	for _, log := range logs {
		if err := r.readFile(runlog.Locate(log)); err != nil {
			return err
		}
	}
	return nil
}

func (r *Report) readFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	name := filepath.Base(path)
	if absolute, err := filepath.Abs(path); err == nil && name == runlog.FileName {
		name = filepath.Base(filepath.Dir(absolute))
	}
	if err := r.Read(file, name); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// Read adds a log. The name is for a run that has none of its own, or shares it with another.
func (r *Report) Read(log io.Reader, name string) error {
	runs, err := readRuns(log, name, maxRuns-len(r.runs))
	if err == nil {
		r.runs = append(r.runs, runs...)
	}
	return err
}

// WriteFile writes the page to path, whole or not at all. It replaces only an HTML file, so that a slip cannot cost a log.
func (r *Report) WriteFile(path string) error {
	if _, err := os.Stat(path); err == nil && !strings.HasPrefix(strings.ToLower(filepath.Ext(path)), ".htm") {
		return fmt.Errorf("%s exists and is not an .html file, so the report does not replace it", path)
	}
	var page bytes.Buffer
	if err := r.Write(&page); err != nil {
		return err
	}
	// atomic.WriteFile would leave a new file readable by its owner alone.
	partial := fmt.Sprintf("%s.%d.partial", path, os.Getpid())
	defer os.Remove(partial)
	err := os.WriteFile(partial, page.Bytes(), 0o666)
	if err == nil {
		err = atomic.ReplaceFile(partial, path)
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, cmp.Or(errors.Unwrap(err), err))
	}
	return nil
}

// Write writes the page.
func (r *Report) Write(w io.Writer) error {
	if len(r.runs) == 0 {
		return errors.New("a report needs a log")
	}
	layout, err := template.New("page").Parse(pageSource)
	if err != nil {
		return err
	}
	p := newPage(r.runs)
	p.Title, p.Preface = cmp.Or(r.Title, p.Title), r.Preface
	return layout.Execute(w, p)
}

// Summary returns the sentences with which the page opens, as plain text.
func (r *Report) Summary() string {
	var text bytes.Buffer
	for i, name := range distinctNames(r.runs) {
		fmt.Fprintf(&text, "%s\n", name)
		for _, f := range r.runs[i].findings() {
			fmt.Fprintf(&text, "  %s %s\n", f.Lead, f.Detail)
		}
	}
	return text.String()
}
