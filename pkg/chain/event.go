package chain

// Event is something that happened in a step, in words.
type Event struct {
	// Name is the kind of event, in snake case.
	Name string `json:"name"`
	// Plugin is filled in by the chain. It is empty for the chain's and the loop's own events.
	Plugin  string `json:"plugin,omitzero"`
	Message string `json:"message"`
}

// The events that more than one part of estune knows by name.
const (
	EventSkip = "skip"
	// EventUnavailable says, once, what cannot be measured or tuned and why. Plugins and adapters emit it.
	EventUnavailable = "unavailable"

	EventStop         = "stop"
	EventPluginFailed = "plugin_failed"
	// EventSkipping says, once, that many steps are being skipped.
	EventSkipping     = "skipping"
	EventStateDropped = "state_dropped"
	// EventUnknownLength says, once, that the step cannot decay for the end of the run.
	EventUnknownLength = "unknown_length"
	// EventOverruled says that the loop's own step size has been replaced for the rest of the run.
	EventOverruled = "overruled"
	// EventRecovery says that the run has gone back to earlier weights.
	EventRecovery = "recovery"
	// EventSetback says that the loss is far above its best, and that nothing was done about it.
	EventSetback = "setback"
)

// IsTrouble reports whether the user must hear of the event, even with no log.
func (e Event) IsTrouble() bool {
	switch e.Name {
	case EventStop, EventPluginFailed, EventSkipping, EventStateDropped, EventUnknownLength, EventOverruled, EventRecovery, EventSetback:
		return true
	}
	return false
}

// IsWarning reports whether a log should mark the event.
func (e Event) IsWarning() bool { return e.IsTrouble() || e.Name == EventUnavailable }
