package chain

// Plugin is one part of a chain, built in or in another process. It may also implement Stateful, Rewinder and
// io.Closer.
type Plugin interface {
	// Spec describes the plugin. It must not change.
	Spec() Spec
	// Step handles one step. It must not change in, nor keep in or out after it returns. A plugin that returns an
	// error, panics or gives an answer that its Spec does not allow is named in an event and not called again.
	Step(in *Input, out *Output) error
}

// Rewinder is a plugin whose estimates go back with the weights. The chain calls it after a step that decides
// Decision.Keep or Decision.GoBack.
type Rewinder interface {
	Keep()
	GoBack()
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
	// Supervisor sees the step size that the limits have left, and skipped steps too. It may bound the step, and have
	// the loop keep its weights or go back to them. A chain has one at most.
	Supervisor Role = "supervisor"
	// Sink sees the final decision and the events of every step, skipped ones included.
	Sink Role = "sink"
)

var roles = []Role{Screen, Monitor, BatchScheduler, StepScheduler, Limit, Supervisor, Sink}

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
	// Patient says that a loop may act on the plugin's output some steps late, so that a Plan can hold for several. A
	// patient Screen never narrows the bounds of its Outlook.
	Patient bool
	// StateVersion is saved with the state. State of a later version is refused.
	StateVersion int
}

// Input is what a plugin sees of a step.
type Input struct {
	// Step counts the updates made before this one, and Samples their samples. Skipped steps count in neither.
	Step    int64
	Samples int64
	// LastStepSize is the OwnUnits of the latest update, or 0 before the first.
	LastStepSize float64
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

// IsEarly reports whether the step is in the first tenth of the run, or among the first 100 of one of unknown length.
func (in *Input) IsEarly() bool {
	budget := in.Observation.Budget
	return in.Samples < budget/10 || budget == 0 && in.Step < 100
}
