package recipe

import (
	"cmp"
	"slices"

	"github.com/estune/estune/plugins/tensorboard"
)

// Record is a chain as a log describes it, so that a replay can build it again.
type Record struct {
	Mode     Mode     `json:"mode"`
	Chain    []string `json:"chain,omitzero"`
	Settings Settings `json:"settings,omitzero"`
	// Others names the plugins that are not built in.
	Others  []string `json:"others,omitempty"`
	Without []string `json:"without,omitempty"`
}

// Record describes the chain.
func (o *Options) Record() Record {
	r := Record{Mode: cmp.Or(o.Mode, Auto), Chain: o.Builtins, Without: o.Without, Settings: o.Settings}
	for _, p := range o.Extra {
		r.Others = append(r.Others, p.Spec().Name)
	}
	return r
}

// Options describes the recorded chain's built-in plugins, but for those that write files: a log is not to choose where.
func (r Record) Options() Options {
	r.Settings.TensorBoard = tensorboard.Settings{}
	names := slices.DeleteFunc(slices.Clone(r.Chain), func(name string) bool { return name == tensorboard.Name })
	// Earlier releases also listed the external plugins that a run was without.
	without := slices.DeleteFunc(slices.Clone(r.Without), func(name string) bool { return !slices.Contains(Names(), name) })
	return Options{Mode: r.Mode, Builtins: names, Without: without, Settings: r.Settings}
}
