package config

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/estune/estune/adapters/recipe"
)

// record is a chain as a log describes it. It has no commands: reading a log must never start a program.
type record struct {
	recipe.Record
	Without []string `json:"without,omitempty"`
}

// Record describes the chain for runlog.Start.Chain, so that a replay can build it again.
func (f *File) Record() (json.RawMessage, error) {
	r := record{Record: f.Options.Record(), Without: f.without}
	r.Others = append(r.Others, f.Externals()...)
	return json.Marshal(r)
}

// FromRecord is the inverse of Record for the built-in plugins, and also names the others. If there is a path, the
// keys of that file replace the record's.
func FromRecord(data json.RawMessage, path string) (f *File, others []string, err error) {
	var r record
	if data != nil {
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&r); err != nil {
			return nil, nil, fmt.Errorf("the log describes a chain that this release cannot build: %w", err)
		}
	}
	f, err = (&File{Options: r.Options(), without: r.Without}).load(path)
	return f, r.Others, err
}
