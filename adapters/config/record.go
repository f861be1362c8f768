package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/estune/estune/adapters/recipe"
)

// record is a chain as a log describes it. It has no commands: reading a log must never start a program.
type record struct {
	Mode     recipe.Mode     `json:"mode"`
	Chain    []string        `json:"chain,omitzero"`
	Without  []string        `json:"without,omitempty"`
	Settings recipe.Settings `json:"settings,omitzero"`
	// Others names the plugins that are not built in.
	Others []string `json:"others,omitempty"`
}

// Record describes the chain for runlog.Start.Chain, so that a replay can build it again.
func (f *File) Record() (json.RawMessage, error) {
	r := record{Mode: cmp.Or(f.Mode, recipe.Auto), Chain: f.Builtins, Without: f.without, Settings: f.Settings}
	for _, p := range f.Extra {
		r.Others = append(r.Others, p.Spec().Name)
	}
	for _, e := range f.externals {
		r.Others = append(r.Others, e.command.Name)
	}
	return json.Marshal(r)
}

// FromRecord is the inverse of Record for the built-in plugins. It also names those that it had to leave out.
func FromRecord(data json.RawMessage) (f *File, others []string, err error) {
	var r record
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&r); err != nil {
		return nil, nil, fmt.Errorf("the log describes a chain that this release cannot build: %w", err)
	}
	return &File{Options: recipe.Options{Mode: r.Mode, Builtins: r.Chain, Settings: r.Settings}, without: r.Without}, r.Others, nil
}
