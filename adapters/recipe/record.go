package recipe

import "cmp"

// Record is a chain as a log describes it, so that a replay can build it again.
type Record struct {
	Mode     Mode     `json:"mode"`
	Chain    []string `json:"chain,omitzero"`
	Settings Settings `json:"settings,omitzero"`
	// Others names the plugins that are not built in.
	Others []string `json:"others,omitempty"`
}

// Record describes the chain. It has no commands: reading a log must never start a program.
func (o *Options) Record() Record {
	r := Record{Mode: cmp.Or(o.Mode, Auto), Chain: o.Builtins, Settings: o.Settings}
	for _, p := range o.Extra {
		r.Others = append(r.Others, p.Spec().Name)
	}
	return r
}
