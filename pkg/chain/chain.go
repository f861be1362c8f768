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
	"slices"

	"github.com/estune/estune/pkg/chain/internal/response"
)

const (
	// maxSkips is how many steps in a row may be skipped before the run is given up. Mixed precision needs up to 40 or
	// so to bring its loss scale down.
	maxSkips = 100
	// The user is warned once manySkips have come close together: each update makes up for skipForgiven of one.
	manySkips, skipForgiven = 25, 0.1
	maxSaid                 = 64
)

// progress is the chain's own state.
type progress struct {
	Steps   int64     `json:"steps"`
	Samples int64     `json:"samples"`
	Skips   int       `json:"skips"`
	Last    lastBatch `json:"last"`
	// RecentSkips counts up to manySkips, and stays there.
	RecentSkips float64 `json:"recent_skips,omitzero"`
	// BatchSize is that of the latest decision, unless the loop has refused it.
	BatchSize int        `json:"batch_size"`
	Batch     batchSizes `json:"batch,omitzero"`
	Measure   Measure    `json:"measure"`
	Clipping  clipping   `json:"clipping,omitzero"`
	// Said holds the latest messages of NoteOnce.
	Said []string `json:"said,omitempty"`
	// Average is the step scheduler's latest, which stays in force with its step size.
	Average Average `json:"average,omitzero"`
	// Plan is for the coming step.
	Plan   Plan   `json:"plan,omitzero"`
	PutOff putOff `json:"put_off,omitzero"`
	// Foreseen is what the latest step expects of the next, plan or no plan. Calm counts the steps that went so.
	Foreseen Plan  `json:"foreseen,omitzero"`
	Calm     int64 `json:"calm,omitzero"`
}

// Chain is a set of plugins in working order. It is not safe for concurrent use.
type Chain struct {
	// Warnings gets a line for each event that is trouble, so that a run with no log is not silent. New sets it to
	// standard error, and nil turns it off.
	Warnings io.Writer

	links    []*link
	deciders int // The links before the sinks.
	draft    draft
	progress progress
	response *response.Meter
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
		if l.spec.Role != Sink {
			c.deciders++
		}
		c.progress.Measure |= l.spec.FirstMeasure.withImplied()
		for _, s := range l.spec.Provides {
			c.in.Signals.Put(Reading{Signal: s})
		}
	}
	return c, nil
}

// Measure is what the coming step should measure.
func (c *Chain) Measure() Measure { return c.progress.Measure }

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

// NoteOnce is Note for a message that a run needs once, however often it applies and the run is resumed.
func (c *Chain) NoteOnce(name, message string) {
	if p := &c.progress; !slices.Contains(p.Said, message) {
		p.Said = append(p.Said, message)
		p.Said = p.Said[max(0, len(p.Said)-maxSaid):]
		c.Note(name, message)
	}
}

// Step decides one update. An error means that the observation is malformed, and leaves the state as it was.
func (c *Chain) Step(o *Observation) (Decision, error) {
	if err := o.Validate(); err != nil {
		return Decision{}, err
	}
	c.begin(o)
	if !c.takeUp() {
		c.runLinks(0, c.deciders)
	}
	c.lookAhead()
	c.runLinks(c.deciders, len(c.links))
	c.finish(&o.Raw)
	return c.in.Decision, nil
}

func (c *Chain) begin(o *Observation) {
	in, p := &c.in, &c.progress
	in.Step, in.Samples, in.LastStepSize, in.Requested, in.Observation = p.Steps, p.Samples, p.Last.StepSize, p.Measure, *o
	in.Events = append(in.Events[:0], c.notes...)
	c.notes = c.notes[:0]
	own := o.OwnStepSize.Or(0)
	in.Decision = Decision{StepSize: own, WantedStepSize: own}
	c.settleBatch()
	o, c.draft = &in.Observation, newDraft(in)
	o.Late = o.Late && p.Plan != Plan{} // A replay under other settings may have made no plan.
	if o.NonFinite = !o.isFinite(); !o.NonFinite {
		c.measureOptimizer(o)
		p.Clipping.convert(o)
	}
	o.Raw = Raw{}
	if o.sanitize(); o.NonFinite {
		in.Noise = NoiseSample{}
		c.skip("", "the loss or the gradient is not finite (NaN or Inf)")
		return
	}
	in.Noise = estimateNoise(o, p.Last)
}

func (c *Chain) runLinks(next, end int) {
	for next < end {
		next = c.runFrom(next, end)
	}
}

// runFrom runs the plugins from index i. If one panics, it returns the index to go on from.
func (c *Chain) runFrom(i, end int) (next int) {
	defer func() {
		if cause := recover(); cause != nil {
			c.fail(c.links[i], fmt.Errorf("it panicked: %v", cause))
			next = i + 1
		}
	}()
	for ; i < end; i++ {
		if l := c.links[i]; !c.in.Decision.Skip || l.spec.Role == Supervisor || l.spec.Role == Sink {
			c.run(l)
		}
	}
	return i
}

func (c *Chain) run(l *link) {
	if l.failure != nil {
		c.applyStepSize(l, "the plugin failed, and its last value stays in force")
		c.draft.add(l.spec.Role, l.stepSize, &Outlook{MaxLoss: Known(MaxMagnitude)})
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
	c.askForBatch(l.spec.Name, out)
	if l.stepSize = out.StepSize; l.spec.Role == StepScheduler {
		c.progress.Average = out.Average
	}
	c.applyStepSize(l, out.Reason)
	c.draft.add(l.spec.Role, out.StepSize, &out.Outlook)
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
		if d.WantedStepSize = step; c.in.Observation.CanAverage {
			d.Average = c.progress.Average
		}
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
		BatchSize: cmp.Or(c.progress.BatchSize, c.in.Observation.BatchSize), BatchRule: c.progress.Batch.Rule,
		Measure: c.progress.Measure &^ MeasureKeptLoss,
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

func (c *Chain) finish(raw *Raw) {
	d, o, p := &c.in.Decision, &c.in.Observation, &c.progress
	o.SampleGrads = nil
	for _, event := range c.in.Events {
		if c.Warnings != nil && event.IsTrouble() {
			fmt.Fprintf(c.Warnings, "estune: step %d: %s\n", c.in.Step+1, event.Message)
		}
	}
	if d.GoBack {
		c.rewind(Rewinder.GoBack)
	} else if d.Keep {
		c.rewind(Rewinder.Keep)
	}
	if p.Measure = d.Measure; d.Skip {
		return
	}
	if p.RecentSkips < manySkips {
		p.RecentSkips = max(0, p.RecentSkips-skipForgiven)
	}
	if raw.Size > 0 {
		c.response.Update(raw.Weights, raw.Grad, o.GradNormSq, d.StepSize)
	}
	c.countBatch()
	p.Steps, p.Samples, p.Skips, p.Last = p.Steps+1, p.Samples+int64(o.BatchSize), 0, lastBatch{Size: o.BatchSize, Loss: o.Loss, StepSize: c.in.OwnUnits()}
}

func (c *Chain) rewind(move func(Rewinder)) {
	if c.response != nil {
		move(c.response)
	}
	for _, l := range c.links {
		if r, ok := l.plugin.(Rewinder); ok && l.failure == nil {
			move(r)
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
