package config

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/estune/estune/adapters/recipe"
)

// Record describes the chain for runlog.Start.Chain, so that a replay can build it again. It has no commands: reading
// a log must never start a program.
func (f *File) Record() (json.RawMessage, error) {
	r := f.Options.Record()
	r.Others = append(r.Others, f.Externals()...)
	return json.Marshal(r)
}

// FromRecord is the inverse of Record for the built-in plugins, and also names the others. If there is a path, the
// keys of that file replace the record's.
func FromRecord(data json.RawMessage, path string) (f *File, others []string, err error) {
	var r recipe.Record
	if data != nil {
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&r); err != nil {
			return nil, nil, fmt.Errorf("the log describes a chain that this release cannot build: %w", err)
		}
	}
	f, err = (&File{Options: r.Options()}).load(path)
	return f, r.Others, err
}
