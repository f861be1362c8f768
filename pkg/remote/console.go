package remote

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"sync"
)

// maxLine is where a plugin's line is broken.
const maxLine = 4096

// consoleLock keeps lines whole, and lets several plugins share a writer.
var consoleLock sync.Mutex

// console passes on what a plugin prints, under its name, and keeps the line that best explains a crash.
type console struct {
	name string
	out  io.Writer
	mu   sync.Mutex
	last string
}

func (c *console) print(line string) {
	c.mu.Lock()
	// Go gives the cause before its stack trace, and Python after.
	if strings.TrimSpace(line) != "" && !strings.HasPrefix(c.last, "panic: ") && !strings.HasPrefix(c.last, "fatal error: ") {
		c.last = line
	}
	c.mu.Unlock()
	c.tell(line)
}

// tell prints a line about the plugin.
func (c *console) tell(line string) {
	consoleLock.Lock()
	defer consoleLock.Unlock()
	fmt.Fprintf(c.out, "[%s] %s\n", c.name, line)
}

func (c *console) lastWords() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.last == "" {
		return ""
	}
	return fmt.Sprintf("; it printed %.200q", c.last)
}

// lineWriter hands each line to handle.
type lineWriter struct {
	handle  func(line string)
	partial []byte
}

func (w *lineWriter) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		line, _, complete := bytes.Cut(rest[:min(len(rest), maxLine-len(w.partial))], []byte("\n"))
		w.partial, rest = append(w.partial, line...), rest[len(line):]
		if complete {
			rest = rest[1:]
		}
		if complete || len(w.partial) == maxLine {
			w.emit()
		}
	}
	return len(data), nil
}

func (w *lineWriter) emit() {
	w.handle(strings.TrimSuffix(string(w.partial), "\r"))
	w.partial = w.partial[:0]
}

func (w *lineWriter) flush() {
	if len(w.partial) > 0 {
		w.emit()
	}
}
