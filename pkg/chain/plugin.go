package chain

// Plugin is one part of a chain, built in or in another process. It may also implement Stateful and io.Closer.
type Plugin interface {
	// Spec describes the plugin. It must not change.
	Spec() Spec
	// Step handles one step. It must not change in, nor keep in or out after it returns. A plugin that returns an
	// error, panics or gives an answer that its Spec does not allow is named in an event and not called again.
	Step(in *Input, out *Output) error
}

// Role fixes when a plugin runs and what it may decide. Roles run in the order listed.
type Role string

const (
	// Screen may skip a step before any estimate has seen it.
	Screen Role = "screen"
	// Monitor only provides signals.
	Monitor Role = "monitor"
	// BatchScheduler chooses the next batch size. A chain has one at most.
	BatchScheduler Role = "batch_scheduler"
	// StepScheduler chooses the step size. A chain has one at most; without it the loop's own step size stands.
	StepScheduler Role = "step_scheduler"
	// Limit bounds the step size. The tightest bound applies.
	Limit Role = "limit"
	// Sink sees the final decision and the events of every step, skipped ones included.
	Sink Role = "sink"
)

var roles = []Role{Screen, Monitor, BatchScheduler, StepScheduler, Limit, Sink}

// Spec is what a plugin declares. The chain orders plugins from it.
type Spec struct {
	// Name is unique in a chain. It keys the plugin's state and settings.
	Name string
	Role Role
	// Doc says in one sentence what the plugin does.
	Doc string
	// Needs must have a provider in the chain; Uses are read if they have one.
	Needs, Uses []Signal
	Provides    []Signal
	// FirstMeasure is asked of the run's first step.
	FirstMeasure Measure
	// StateVersion is saved with the state. State of a later version is refused.
	StateVersion int
}

// Input is what a plugin sees of a step.
type Input struct {
	// Step counts the updates made before this one, and Samples their samples. Skipped steps count in neither.
	Step    int64
	Samples int64
	// Requested is what the plugins asked of this step.
	Requested   Measure
	Observation Observation
	// Noise is the noise sample that the observation yields, if any.
	Noise   NoiseSample
	Signals Board
	// Decision is as the earlier plugins left it.
	Decision Decision
	// Events are those of this step so far.
	Events []Event
}

// Event is something that happened in a step, in words.
type Event struct {
	// Name is the kind of event, in snake case.
	Name string `json:"name"`
	// Plugin is filled in by the chain. It is empty for the chain's and the loop's own events.
	Plugin  string `json:"plugin,omitzero"`
	Message string `json:"message"`
}
