package chain

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/estune/estune/pkg/chain/internal/response"
)

// StateFormat is the version of what Chain.Save writes.
const StateFormat = 1

// Stateful is a plugin whose state is saved with the chain's.
type Stateful interface {
	Save() ([]byte, error)
	// Restore loads what Save wrote under the given Spec.StateVersion, which may be an earlier one.
	Restore(version int, data []byte) error
}

// JSONState makes a plugin Stateful: embed it, and keep all state in State.
type JSONState[T any] struct{ State T }

// Save writes State as JSON.
func (s *JSONState[T]) Save() ([]byte, error) { return json.Marshal(&s.State) }

// Restore reads State from JSON.
func (s *JSONState[T]) Restore(_ int, data []byte) error {
	var state T
	if err := json.Unmarshal(data, &state); err != nil {
		return err
	}
	s.State = state
	return nil
}

// RewindingState is JSONState for a plugin that is also a Rewinder. T must hold no slice, map or pointer.
type RewindingState[T any] struct {
	State T
	kept  T
}

// Keep remembers State.
func (s *RewindingState[T]) Keep() { s.kept = s.State }

// GoBack returns to what Keep remembered.
func (s *RewindingState[T]) GoBack() { s.State = s.kept }

// Save writes State and what is kept of it, as two JSON values.
func (s *RewindingState[T]) Save() ([]byte, error) {
	var data bytes.Buffer
	encoder := json.NewEncoder(&data)
	err := errors.Join(encoder.Encode(&s.State), encoder.Encode(&s.kept))
	return data.Bytes(), err
}

// Restore reads what Save wrote, or what JSONState did.
func (s *RewindingState[T]) Restore(_ int, data []byte) error {
	var state, kept T
	decoder := json.NewDecoder(bytes.NewReader(data))
	err := decoder.Decode(&state)
	if err == nil && decoder.More() {
		err = decoder.Decode(&kept)
	}
	if err == nil {
		s.State, s.kept = state, kept
	}
	return err
}

type savedChain struct {
	Format   int                    `json:"format"`
	Progress progress               `json:"progress"`
	Response *response.Meter        `json:"response,omitempty"`
	Notes    []Event                `json:"notes,omitempty"`
	Plugins  map[string]savedPlugin `json:"plugins"`
}

type savedPlugin struct {
	Version  int               `json:"version"`
	State    []byte            `json:"state,omitempty"`
	StepSize Value             `json:"step_size,omitzero"`
	Numbers  map[string]Value  `json:"numbers,omitempty"`
	Labels   map[string]string `json:"labels,omitempty"`
}

// Save returns the state of the chain and of all its plugins. A plugin that has failed keeps its signals and its last
// step size, and starts afresh after Restore.
func (c *Chain) Save() ([]byte, error) {
	saved := savedChain{Format: StateFormat, Progress: c.progress, Response: c.response, Notes: c.notes, Plugins: map[string]savedPlugin{}}
	for _, l := range c.links {
		entry := savedPlugin{Version: l.spec.StateVersion, StepSize: l.stepSize, Numbers: map[string]Value{}, Labels: map[string]string{}}
		for _, s := range l.spec.Provides {
			switch s := s.(type) {
			case Number:
				entry.Numbers[s.name] = c.in.Signals.Number(s)
			case Label:
				entry.Labels[s.name] = c.in.Signals.Label(s)
			}
		}
		if stateful, ok := l.plugin.(Stateful); ok && l.failure == nil {
			var err error
			if entry.State, err = stateful.Save(); err != nil {
				return nil, fmt.Errorf("saving plugin %q: %w", l.spec.Name, err)
			}
		}
		saved.Plugins[l.spec.Name] = entry
	}
	return json.Marshal(saved)
}

// Restore loads what Save wrote. Plugins that the saved chain lacked start afresh, and the state of plugins that this
// chain lacks is dropped, with an event. After an error the state is as it was.
func (c *Chain) Restore(data []byte) error {
	var saved savedChain
	if err := json.Unmarshal(data, &saved); err != nil {
		return fmt.Errorf("the saved state is damaged or cut off: %w", err)
	}
	if saved.Format != StateFormat {
		return fmt.Errorf("the saved state has format %d, and this release reads format %d", saved.Format, StateFormat)
	}
	if p := saved.Progress; p.Steps < 0 || p.Samples < 0 || p.BatchSize < 0 || p.BatchSize > MaxBatchSize {
		return errors.New("the saved state is damaged: a count is out of range")
	}
	if err := c.restorePlugins(saved.Plugins); err != nil {
		return err
	}
	c.progress, c.response, c.notes = saved.Progress, saved.Response, saved.Notes
	for _, l := range c.links {
		if p := &c.progress; l.spec.Role == BatchScheduler && p.Steps > 0 && p.Batch == (batchSizes{}) {
			p.Batch.Rule = l.spec.Name // Earlier releases saved only the size.
		}
		entry := saved.Plugins[l.spec.Name]
		delete(saved.Plugins, l.spec.Name)
		l.stepSize = entry.StepSize
		for _, s := range l.spec.Provides {
			c.in.Signals.Put(Reading{Signal: s, Number: entry.Numbers[s.Name()], Label: entry.Labels[s.Name()]})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(saved.Plugins)) {
		if len(saved.Plugins[name].State) > 0 {
			c.Note(EventStateDropped, fmt.Sprintf("the saved state of plugin %q was not loaded, as the chain lacks that plugin", name))
		}
	}
	return nil
}

func (c *Chain) restorePlugins(entries map[string]savedPlugin) (err error) {
	for _, l := range c.links {
		name, entry := l.spec.Name, entries[l.spec.Name]
		stateful, ok := l.plugin.(Stateful)
		if !ok || len(entry.State) == 0 || l.failure != nil {
			continue
		}
		if entry.Version > l.spec.StateVersion {
			return fmt.Errorf("plugin %q reads state up to version %d, but the saved state has version %d", name, l.spec.StateVersion, entry.Version)
		}
		before, saveErr := stateful.Save()
		if saveErr != nil {
			return fmt.Errorf("restoring plugin %q: %w", name, saveErr)
		}
		defer func() {
			if err != nil {
				err = errors.Join(err, stateful.Restore(l.spec.StateVersion, before))
			}
		}()
		if err := stateful.Restore(entry.Version, entry.State); err != nil {
			return fmt.Errorf("restoring plugin %q: %w", name, err)
		}
	}
	return nil
}
