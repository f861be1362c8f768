// Package chain turns a training loop's observations into decisions, by passing each through an ordered set of
// plugins: screens, monitors, the batch scheduler, the step scheduler, limits, the supervisor
// and sinks.
package chain

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
)

// Decision tells the loop what to do with the gradient that it has just reported, and how to take the next.
type Decision struct {
	// StepSize is the learning rate for this update, in the optimizer's own units.
	StepSize float64 `json:"step_size"`
	// StepRule names the plugin that set or bound StepSize, and StepReason says why. Both are empty if the loop's
	// own step size stands.
	StepRule   string `json:"step_rule,omitzero"`
	StepReason string `json:"step_reason,omitzero"`
	// WantedStepSize is the step size before the limits.
	WantedStepSize float64 `json:"wanted_step_size"`
	// BatchSize is the size asked of the next batch, and BatchReason says why.
	BatchSize   int    `json:"batch_size"`
	BatchReason string `json:"batch_reason,omitzero"`
	// Measure is what the next step should measure.
	Measure Measure `json:"measure"`
	// Skip tells the loop to leave the weights and the optimizer's state alone. A probe that was asked for still
	// refers to the last update that was made.
	Skip bool `json:"skip,omitzero"`
	// Keep tells a loop that can go back to copy its weights and its optimizer's state before this update, in place of
	// its last copy.
	Keep bool `json:"keep,omitzero"`
	// GoBack comes with Skip, and tells it to put that copy back. The next step has no probe.
	GoBack bool `json:"go_back,omitzero"`
	// Stop asks the loop to end the run after this step, and StopReason says why.
	Stop       bool   `json:"stop,omitzero"`
	StopReason string `json:"stop_reason,omitzero"`
}

// Limited reports whether a limit cut the step.
func (d Decision) Limited() bool { return d.StepSize < d.WantedStepSize }

// AsksForBatch reports whether a scheduler chose BatchSize. If none did, it only echoes the size of the batch o.
func (d Decision) AsksForBatch(o *Observation) bool {
	return d.BatchReason != "" || d.BatchSize != o.BatchSize
}

const (
	// maxSkips is how many steps in a row may be skipped before the run is given up. Mixed precision needs up to 40 or
	// so to bring its loss scale down.
	maxSkips = 100
	// The user is warned once manySkips have come close together: each update makes up for skipForgiven of one.
	manySkips, skipForgiven = 25, 0.1
)

// progress is the chain's own state.
type progress struct {
	Steps   int64     `json:"steps"`
	Samples int64     `json:"samples"`
	Skips   int       `json:"skips"`
	Last    lastBatch `json:"last"`
	// RecentSkips counts up to manySkips, and stays there.
	RecentSkips float64 `json:"recent_skips,omitzero"`
	// BatchSize is the latest size asked for.
	BatchSize int     `json:"batch_size"`
	Measure   Measure `json:"measure"`
}

// Chain is a set of plugins in working order. It is not safe for concurrent use.
type Chain struct {
	// Warnings gets a line for each event that is trouble, so that a run with no log is not silent. New sets it to
	// standard error, and nil turns it off.
	Warnings io.Writer

	links    []*link
	progress progress
	notes    []Event
	in       Input
	out      Output
}

// New orders the plugins by their declarations. It refuses a missing or doubled provider.
func New(plugins ...Plugin) (*Chain, error) {
	links, err := wire(plugins)
	if err != nil {
		return nil, err
	}
	c := &Chain{Warnings: os.Stderr, links: links}
	for _, l := range links {
		c.progress.Measure |= l.spec.FirstMeasure.withImplied()
		for _, s := range l.spec.Provides {
			c.in.Signals.Put(Reading{Signal: s})
		}
	}
	return c, nil
}

// Measure is what the coming step should measure.
func (c *Chain) Measure() Measure { return c.progress.Measure }

// BatchSize is the size asked of the coming batch, or 0 before the first step.
func (c *Chain) BatchSize() int { return c.progress.BatchSize }

// Steps counts the updates so far.
func (c *Chain) Steps() int64 { return c.progress.Steps }

// Samples counts the samples of the updates so far.
func (c *Chain) Samples() int64 { return c.progress.Samples }

// Last is the latest step as the sinks saw it, valid until the next. Its Signals are the current ones.
func (c *Chain) Last() *Input { return &c.in }

// Specs describes the plugins, in the order in which they run.
func (c *Chain) Specs() []Spec {
	specs := make([]Spec, len(c.links))
	for i, l := range c.links {
		specs[i] = l.spec
	}
	return specs
}

// Note adds an event of the loop's own to the next step.
func (c *Chain) Note(name, message string) {
	c.notes = append(c.notes, Event{Name: name, Message: message})
}

// Step decides one update. An error means that the observation is malformed, and leaves the state as it was.
func (c *Chain) Step(o *Observation) (Decision, error) {
	if err := o.Validate(); err != nil {
		return Decision{}, err
	}
	c.begin(o)
	for next := 0; next < len(c.links); {
		next = c.runFrom(next)
	}
	c.finish()
	return c.in.Decision, nil
}

func (c *Chain) begin(o *Observation) {
	in, p := &c.in, &c.progress
	in.Step, in.Samples, in.Requested, in.Observation = p.Steps, p.Samples, p.Measure, *o
	in.Events = append(in.Events[:0], c.notes...)
	c.notes = c.notes[:0]
	own := o.OwnStepSize.Or(0)
	in.Decision = Decision{StepSize: own, WantedStepSize: own, BatchSize: o.BatchSize}
	if in.Observation.sanitize(); in.Observation.NonFinite {
		in.Noise = NoiseSample{}
		c.skip("", "the loss or the gradient is not finite (NaN or Inf)")
		return
	}
	in.Noise = estimateNoise(&in.Observation, p.Last)
}

// runFrom runs the plugins from index i. If one panics, it returns the index to go on from.
func (c *Chain) runFrom(i int) (next int) {
	defer func() {
		if cause := recover(); cause != nil {
			c.fail(c.links[i], fmt.Errorf("it panicked: %v", cause))
			next = i + 1
		}
	}()
	for ; i < len(c.links); i++ {
		if l := c.links[i]; !c.in.Decision.Skip || l.spec.Role == Supervisor || l.spec.Role == Sink {
			c.run(l)
		}
	}
	return i
}

func (c *Chain) run(l *link) {
	if l.failure != nil {
		c.applyStepSize(l, "the plugin failed, and its last value stays in force")
		return
	}
	c.out.Reset()
	err := l.plugin.Step(&c.in, &c.out)
	if err == nil {
		err = c.out.Check(&l.spec)
	}
	if err != nil {
		c.fail(l, err)
		return
	}
	c.apply(l, &c.out)
}

func (c *Chain) fail(l *link, cause error) {
	l.failure = fmt.Errorf("plugin %q failed at step %d: %w", l.spec.Name, c.in.Step, cause)
	event := Event{Name: EventPluginFailed, Plugin: l.spec.Name, Message: l.failure.Error()}
	if l.spec.Role == Sink {
		// Some sinks have had this step already, so all hear of it in the next.
		c.notes = append(c.notes, event)
		return
	}
	c.in.Events = append(c.in.Events, event)
	c.run(l)
}

func (c *Chain) apply(l *link, out *Output) {
	d, cells := &c.in.Decision, c.in.Signals.cells
	for _, w := range out.numbers {
		cells[w.signal.index].number = w.value
	}
	for _, w := range out.labels {
		cells[w.signal.index].label = w.value
	}
	for _, event := range out.Events {
		event.Plugin = l.spec.Name
		c.in.Events = append(c.in.Events, event)
	}
	d.Measure |= out.Measure.withImplied()
	if out.BatchSize > 0 {
		d.BatchSize, d.BatchReason = out.BatchSize, out.Reason
	}
	l.stepSize = out.StepSize
	c.applyStepSize(l, out.Reason)
	if out.Stop {
		c.stop(l.spec.Name, out.Reason, true)
	}
	if out.Skip {
		c.skip(l.spec.Name, out.Reason)
	}
	if canGoBack := c.in.Observation.CanGoBack; canGoBack && out.GoBack {
		c.goBack(l.spec.Name, out.Reason)
	} else if canGoBack && out.Keep && !d.Skip {
		d.Keep = true
	}
}

func (c *Chain) applyStepSize(l *link, reason string) {
	d := &c.in.Decision
	step, ok := l.stepSize.Get()
	if !ok || (l.spec.Role != StepScheduler && step >= d.StepSize) {
		return
	}
	d.StepSize, d.StepRule, d.StepReason = step, l.spec.Name, reason
	if l.spec.Role == StepScheduler {
		d.WantedStepSize = step
	}
}

func (c *Chain) skip(plugin, reason string) {
	p := &c.progress
	c.drop(plugin, reason)
	if p.Skips == 0 {
		c.in.Events = append(c.in.Events, Event{Name: EventSkip, Plugin: plugin, Message: "the step was skipped: " + reason})
	}
	if before := p.RecentSkips; before < manySkips {
		if p.RecentSkips++; p.RecentSkips >= manySkips {
			c.in.Events = append(c.in.Events, Event{Name: EventSkipping, Plugin: plugin, Message: "many steps are being skipped: " + reason})
		}
	}
	if p.Skips++; p.Skips >= maxSkips {
		c.stop(plugin, fmt.Sprintf("%d steps in a row were skipped: %s", p.Skips, reason), p.Skips == maxSkips)
	}
}

// drop leaves the batch and the requests as they were, but for the costly one that the supervisor renews if it must.
func (c *Chain) drop(plugin, reason string) {
	c.in.Decision = Decision{
		Skip: true, StepRule: plugin, StepReason: reason,
		BatchSize: cmp.Or(c.progress.BatchSize, c.in.Observation.BatchSize), Measure: c.progress.Measure &^ MeasureKeptLoss,
	}
}

func (c *Chain) goBack(plugin, reason string) {
	d := &c.in.Decision
	stop, stopReason := d.Stop, d.StopReason
	c.drop(plugin, reason)
	d.GoBack, d.Stop, d.StopReason = true, stop, stopReason
	d.Measure = d.Measure&^MeasureProbe | MeasureMetric
	c.progress.Skips, c.progress.Last = 0, lastBatch{}
}

func (c *Chain) stop(plugin, reason string, isNews bool) {
	c.in.Decision.Stop, c.in.Decision.StopReason = true, reason
	if isNews {
		c.in.Events = append(c.in.Events, Event{Name: EventStop, Plugin: plugin, Message: reason})
	}
}

func (c *Chain) finish() {
	d, o := &c.in.Decision, &c.in.Observation
	o.SampleGrads = nil
	for _, event := range c.in.Events {
		if c.Warnings != nil && event.IsTrouble() {
			fmt.Fprintf(c.Warnings, "estune: step %d: %s\n", c.in.Step+1, event.Message)
		}
	}
	if d.Keep || d.GoBack {
		c.rewind(d.GoBack)
	}
	if d.Skip {
		c.progress.Measure = d.Measure
		return
	}
	recentSkips := c.progress.RecentSkips
	if recentSkips < manySkips {
		recentSkips = max(0, recentSkips-skipForgiven)
	}
	c.progress = progress{
		RecentSkips: recentSkips,
		Steps:       c.progress.Steps + 1,
		Samples:     c.progress.Samples + int64(o.BatchSize),
		Last:        lastBatch{Size: o.BatchSize, Loss: o.Loss},
		BatchSize:   d.BatchSize,
		Measure:     d.Measure,
	}
}

func (c *Chain) rewind(goBack bool) {
	for _, l := range c.links {
		switch r, ok := l.plugin.(Rewinder); {
		case !ok || l.failure != nil:
		case goBack:
			r.GoBack()
		default:
			r.Keep()
		}
	}
}

// Err joins the failures of plugins so far. Training may go on in spite of them.
func (c *Chain) Err() error {
	var failures []error
	for _, l := range c.links {
		if l.failure != nil {
			failures = append(failures, l.failure)
		}
	}
	return errors.Join(failures...)
}

// Close closes the plugins that are an io.Closer.
func (c *Chain) Close() error {
	var failures []error
	for _, l := range c.links {
		if closer, ok := l.plugin.(io.Closer); ok {
			if err := closer.Close(); err != nil {
				failures = append(failures, fmt.Errorf("closing plugin %q: %w", l.spec.Name, err))
			}
		}
	}
	return errors.Join(failures...)
}
