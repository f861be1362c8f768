package config

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/settings"
)

// Description is what `estune plugins` shows of a plugin.
type Description struct {
	Name string     `json:"name"`
	Role chain.Role `json:"role"`
	Doc  string     `json:"doc"`
	// Modes are those whose chain has a built-in plugin by default; Command runs an external one.
	Modes    []recipe.Mode      `json:"modes,omitempty"`
	Command  []string           `json:"command,omitempty"`
	Needs    []string           `json:"needs"`
	Uses     []string           `json:"uses"`
	Provides []string           `json:"provides"`
	Settings []settings.Setting `json:"settings"`
}

// Describe lists the built-in plugins, and then the file's external ones, each of which it starts and stops.
func (f *File) Describe() ([]Description, error) {
	modes := map[string][]recipe.Mode{}
	for _, mode := range recipe.Modes() {
		plugins, err := buildBuiltins(recipe.Options{Mode: mode})
		if err != nil {
			return nil, err
		}
		for _, p := range plugins {
			modes[p.Spec().Name] = append(modes[p.Spec().Name], mode)
		}
	}
	builtins, err := buildBuiltins(recipe.Options{Mode: f.Mode, Builtins: recipe.Names(), Settings: f.Settings})
	if err != nil {
		return nil, err
	}
	var list []Description
	for _, p := range builtins {
		d := describe(p.Spec(), builtinSettings(p.Spec().Name))
		d.Modes = modes[d.Name]
		list = append(list, d)
	}
	if err := closeAll(builtins); err != nil {
		return nil, err
	}
	for _, e := range f.externals {
		plugin, known, err := f.start(e)
		if err != nil {
			return nil, f.locate(err)
		}
		d := describe(plugin.Spec(), known)
		d.Command = e.command.Args
		list = append(list, d)
		if err := plugin.Close(); err != nil {
			return nil, fmt.Errorf("closing plugin %q: %w", d.Name, err)
		}
	}
	return list, nil
}

func describe(spec chain.Spec, known []settings.Setting) Description {
	return Description{
		Name: spec.Name, Role: spec.Role, Doc: spec.Doc, Settings: append([]settings.Setting{}, known...),
		Needs: signalNames(spec.Needs), Uses: signalNames(spec.Uses), Provides: signalNames(spec.Provides),
	}
}

func signalNames(signals []chain.Signal) []string {
	names := make([]string, len(signals))
	for i, s := range signals {
		names[i] = s.Name()
	}
	return names
}

// Print writes the description for a person.
func (d Description) Print(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%s (%s)\n  %s\n", d.Name, strings.ReplaceAll(string(d.Role), "_", " "), d.Doc)
	row := func(title, separator string, items []string) {
		if len(items) > 0 {
			fmt.Fprintf(w, "  %s\t%s\n", title, strings.Join(items, separator))
		}
	}
	var modes []string
	for _, mode := range d.Modes {
		modes = append(modes, string(mode))
	}
	row("modes", ", ", modes)
	row("command", " ", d.Command)
	row("needs", ", ", d.Needs)
	row("uses", ", ", d.Uses)
	row("provides", ", ", d.Provides)
	for _, s := range d.Settings {
		fmt.Fprintf(w, "  setting\t%s (%s): %s\n", s.Name, s.Kind, s.Doc)
	}
	return w.Flush()
}
