// Package tensorboard is a sink that writes a run's numbers and events as a TensorBoard event file.
//
// A step only copies its values to a queue, which another goroutine encodes and writes. If the disk cannot keep up,
// steps are left out and the file says so; training never waits.
package tensorboard

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"time"

	"github.com/estune/estune/pkg/chain"
)

// Name is the plugin's name in a chain.
const Name = "tensorboard"

// Settings configures the plugin.
type Settings struct {
	Dir   string `json:"dir" doc:"The folder for this run's event file. Either setting adds the plugin to the chain. Default: tensorboard."`
	Every int    `json:"every" doc:"Write the numbers of every n-th step. Events are always written. Default 1."`
}

const (
	// maxQueued bounds the values that wait for the disk, and from wakeAt the writer is woken before its time.
	maxQueued     = 1 << 18
	wakeAt        = 1 << 12
	flushInterval = time.Second
	closeDeadline = 10 * time.Second
)

// value is a scalar, or a text if it has one.
type value struct {
	group, name, text string
	step              int64
	number            float64
	// time is in seconds since 1970.
	time float64
}

// Plugin is the sink. It must be closed.
type Plugin struct {
	every  int64
	open   opener
	labels map[string]string
	// wake and done are nil until the first step starts the writer, so a run that makes none leaves no file.
	wake, done chan struct{}

	mutex   sync.Mutex
	queue   []value
	dropped int64
	closed  bool
	err     error
}

// New returns the sink.
func New(s Settings) (*Plugin, error) {
	if s.Every < 0 {
		return nil, fmt.Errorf("every is %d; it must be positive", s.Every)
	}
	return &Plugin{every: int64(max(1, s.Every)), open: fileIn(cmp.Or(s.Dir, Name)), labels: map[string]string{}}, nil
}

// Spec implements chain.Plugin.
func (*Plugin) Spec() chain.Spec {
	return chain.Spec{Name: Name, Role: chain.Sink, Doc: "Writes the steps, signals and events for TensorBoard, off the training thread."}
}

// Step implements chain.Plugin. A failure to write is returned by a later Step, or by Close.
func (p *Plugin) Step(in *chain.Input, _ *chain.Output) error {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	switch {
	case p.err != nil:
		return p.err
	case p.closed:
		return errors.New("it has been closed")
	case p.wake == nil:
		p.wake, p.done = make(chan struct{}, 1), make(chan struct{})
		go p.write(in.Step + 1)
	}
	if len(p.queue) >= maxQueued {
		p.dropped++
		return nil
	}
	p.enqueue(in)
	if len(p.queue) >= wakeAt {
		p.wakeWriter()
	}
	return nil
}

func (p *Plugin) enqueue(in *chain.Input) {
	step, now := in.Step+1, seconds(time.Now())
	add := func(group, name string, number float64, text string) {
		p.queue = append(p.queue, value{group: group, name: name, text: text, step: step, number: number, time: now})
	}
	o, d := &in.Observation, &in.Decision
	withNumbers := !d.Skip && in.Step%p.every == 0
	if withNumbers {
		add("train/", "loss", o.Loss, "")
		add("train/", "grad_norm", math.Sqrt(o.GradNormSq), "")
		add("train/", "step_size", d.StepSize, "")
		add("train/", "wanted_step_size", d.WantedStepSize, "")
		add("train/", "batch_size", float64(o.BatchSize), "")
	}
	for reading := range in.Signals.All() {
		name := reading.Signal.Name()
		if x, ok := reading.Number.Get(); ok && withNumbers {
			add("signals/", name, x, "")
		} else if !ok && p.labels[name] != reading.Label {
			p.labels[name] = reading.Label
			add("signals/", name, 0, reading.Label)
		}
	}
	// TensorBoard keeps one text for each tag and step.
	var messages []string
	for _, event := range in.Events {
		messages = append(messages, event.Name+": "+event.Message)
	}
	if len(messages) > 0 {
		add("", "events", 0, strings.Join(messages, "\n"))
	}
}

func (p *Plugin) wakeWriter() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Close writes what is queued. It gives up on a disk that does not answer.
func (p *Plugin) Close() error {
	p.mutex.Lock()
	p.closed = true
	p.mutex.Unlock()
	if p.done == nil {
		return nil
	}
	p.wakeWriter()
	select {
	case <-p.done:
		return p.err
	case <-time.After(closeDeadline):
		return fmt.Errorf("the event file was not finished within %v", closeDeadline)
	}
}

func seconds(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }
