package tensorboard

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"
)

type opener func() (io.WriteCloser, error)

// fileIn opens a new file, never an earlier one. TensorBoard reads a folder's files in the order of their names.
func fileIn(dir string) opener {
	return func() (io.WriteCloser, error) {
		if err := os.MkdirAll(dir, 0o777); err != nil {
			return nil, err
		}
		now := time.Now()
		name := fmt.Sprintf("events.out.tfevents.%010d.%09d.%d.estune", now.Unix(), now.Nanosecond(), os.Getpid())
		return os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	}
}

// write is the writer's goroutine.
func (p *Plugin) write(firstStep int64) {
	defer close(p.done)
	file, err := p.open()
	if err == nil {
		err = errors.Join(p.drainInto(file, firstStep), file.Close())
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.err = err
}

// drainInto writes the queue from time to time, until the plugin is closed.
func (p *Plugin) drainInto(file io.Writer, firstStep int64) error {
	ticker := time.NewTicker(flushInterval)
	defer ticker.Stop()
	var e encoder
	e.begin(seconds(time.Now()), firstStep)
	var taken []value
	for {
		p.mutex.Lock()
		dropped, closed := p.dropped, p.closed
		taken, p.queue, p.dropped = p.queue, taken[:0], 0
		p.mutex.Unlock()
		if dropped > 0 {
			last := taken[len(taken)-1]
			text := fmt.Sprintf("the next %d steps are left out, as the disk did not keep up", dropped)
			taken = append(taken, value{name: "left_out", text: text, step: last.step, time: last.time})
		}
		if e.values(taken); len(e.records) > 0 {
			if _, err := file.Write(e.records); err != nil {
				return err
			}
			e.records = e.records[:0]
		}
		if closed {
			return nil
		}
		select {
		case <-p.wake:
		case <-ticker.C:
		}
	}
}
