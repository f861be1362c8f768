// Package conformance checks that a plugin keeps the contract of package chain. A plugin's test is:
//
//	func TestConformance(t *testing.T) {
//		conformance.Test(t, conformance.Subject{New: func() (chain.Plugin, error) { return New(Settings{}) }})
//	}
//
// `estune plugins check` runs the same checks on a plugin in any language.
package conformance

import (
	"fmt"
	"io"

	"github.com/estune/estune/pkg/chain"
)

// Subject is a plugin under test.
type Subject struct {
	// New builds a fresh plugin, with the same settings each time.
	New func() (chain.Plugin, error)
	// Others, if set, builds the plugins that it runs beside, such as recipe.Plugins does. Those that it replaces are
	// left out. Signals that no plugin provides get made-up values.
	Others func() ([]chain.Plugin, error)
}

// Result is the outcome of one check. Err is nil if the plugin passed.
type Result struct {
	Check string
	Err   error
}

// firstCheck records the runs that the others give to fresh plugins.
const firstCheck = "ordinary runs"

var checks = []struct {
	name string
	run  func(*Subject, []recording) error
}{
	{"determinism", checkDeterminism},
	{"save and restore", checkResume},
	{"damaged state", checkDamagedState},
	{"declared inputs", checkDeclaredInputs},
	{"borrowed input", checkBorrowedInput},
	{"hostile observations", checkHostile},
	{"bounded state", checkBoundedState},
}

// Check runs the checks, up to the first that fails, since each builds on those before it.
func Check(s Subject) []Result {
	var recordings []recording
	for _, run := range ordinaryRuns {
		r, err := s.record(run)
		if err != nil {
			return []Result{{firstCheck, err}}
		}
		recordings = append(recordings, r)
	}
	results := []Result{{Check: firstCheck}}
	for _, check := range checks {
		err := check.run(&s, recordings)
		if results = append(results, Result{check.name, err}); err != nil {
			break
		}
	}
	return results
}

// T is the part of *testing.T that Test uses.
type T interface {
	Helper()
	Errorf(format string, args ...any)
}

// Test fails t if the plugin fails a check.
func Test(t T, s Subject) {
	t.Helper()
	for _, result := range Check(s) {
		if result.Err != nil {
			t.Errorf("%s: %v", result.Check, result.Err)
		}
	}
}

// with runs use on a fresh plugin, and closes it.
func (s *Subject) with(use func(chain.Plugin) error) error {
	return contained(func() (err error) {
		plugin, err := s.New()
		if err != nil {
			return fmt.Errorf("building it: %w", err)
		}
		defer func() {
			if closeErr := closePlugin(plugin); err == nil && closeErr != nil {
				err = fmt.Errorf("closing it: %w", closeErr)
			}
		}()
		return use(plugin)
	})
}

func closePlugin(p chain.Plugin) error {
	if closer, ok := p.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

func contained(call func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("it panicked: %v", cause)
		}
	}()
	return call()
}

// save returns a plugin's state, or nil if it has none.
func save(p chain.Plugin) ([]byte, error) {
	stateful, ok := p.(chain.Stateful)
	if !ok {
		return nil, nil
	}
	state, err := stateful.Save()
	if err != nil {
		return nil, fmt.Errorf("its state cannot be saved: %w", err)
	}
	return state, nil
}

// restore does as a chain does, which passes over an empty state.
func restore(p chain.Plugin, state []byte) error {
	if stateful, ok := p.(chain.Stateful); ok && len(state) > 0 {
		return stateful.Restore(p.Spec().StateVersion, state)
	}
	return nil
}
