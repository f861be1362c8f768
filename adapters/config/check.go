package config

import (
	"fmt"
	"slices"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/conformance"
)

// Externals names the file's external plugins.
func (f *File) Externals() []string {
	names := make([]string, len(f.externals))
	for i, e := range f.externals {
		names[i] = e.command.Name
	}
	return names
}

// Subject is one plugin, with the file's settings and beside its built-in ones, for the conformance kit.
func (f *File) Subject(name string) (conformance.Subject, error) {
	// As in a replay, the built-ins write no files: these runs are made up.
	options := f.Options.Record().Options()
	subject := conformance.Subject{Others: func() ([]chain.Plugin, error) { return buildBuiltins(options) }}
	switch i := slices.Index(f.Externals(), name); {
	case i >= 0:
		inStep := *f
		inStep.WaitForSinks = true
		subject.New = func() (chain.Plugin, error) {
			plugin, _, err := inStep.start(f.externals[i])
			return plugin, f.locate(err)
		}
	case slices.Contains(recipe.Names(), name):
		subject.New = func() (chain.Plugin, error) { return buildBuiltin(options, name) }
	default:
		return subject, fmt.Errorf("unknown plugin %q; the plugins are %v", name, f.names())
	}
	return subject, nil
}

func buildBuiltin(options recipe.Options, name string) (chain.Plugin, error) {
	options.Builtins, options.Without = []string{name}, nil
	plugins, err := buildBuiltins(options)
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(plugins, func(p chain.Plugin) bool { return p.Spec().Name == name })
	return plugins[i], nil
}
