// Package config reads the configuration file, which names the mode, the chain and each plugin's settings, and starts
// the external plugins that it names.
//
//	file, err := config.Load(path)
//	file.Logger = &logger // Or any other field of recipe.Options.
//	c, err := file.NewChain()
//	defer c.Close()
package config

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/goccy/go-yaml/ast"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/remote"
)

// File is a configuration that has been read and checked. No program has been started.
type File struct {
	// Options is the chain without its external plugins. Mode is empty if the file names none. A caller may change
	// any of it, as for a flag, before Start or NewChain.
	recipe.Options
	// PluginOutput receives what external plugins print. The default is standard error.
	PluginOutput io.Writer
	// WaitForSinks makes external sinks keep pace with the steps. It is for when no training waits.
	WaitForSinks bool

	path      string
	externals []*external
	// wiring is the key that is blamed if the plugins do not fit together.
	wiring node
}

type external struct {
	key      node
	command  remote.Command
	settings entry
}

// Load reads a configuration file in YAML or JSON. The empty path gives the defaults.
func Load(path string) (*File, error) { return (&File{}).load(path) }

// load reads a file over what f already holds.
func (f *File) load(path string) (*File, error) {
	if path == "" {
		return f, nil
	}
	source, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("reading the configuration: %w", err)
	}
	defer source.Close()
	f.path = path
	root, err := parse(source)
	if err == nil {
		err = f.read(root)
	}
	if err != nil {
		return nil, f.locate(err)
	}
	return f, nil
}

func (f *File) read(root node) error {
	top, err := root.fields("key", []string{"mode", "chain", "without", "settings", "external"})
	if err != nil {
		return err
	}
	if value := top["mode"].value; !value.isEmpty() {
		if f.Mode, err = oneOf(value, "mode", recipe.Modes()); err != nil {
			return err
		}
	}
	if err := f.readExternals(top["external"]); err != nil {
		return err
	}
	if err := f.readSettings(top["settings"].value); err != nil {
		return err
	}
	return f.readChain(top["chain"], top["without"])
}

// names lists the plugins that the file may name.
func (f *File) names() []string { return append(recipe.Names(), f.Externals()...) }

func (f *File) readChain(chain, without entry) (err error) {
	if chain.value.isEmpty() && without.value.isEmpty() {
		return nil
	}
	if f.Without, err = f.readNames(without.value); err != nil {
		return err
	}
	listed, err := f.readNames(chain.value)
	if err != nil {
		return err
	}
	f.externals = slices.DeleteFunc(f.externals, func(e *external) bool { return slices.Contains(f.Without, e.command.Name) })
	if len(f.Without) > 0 {
		f.wiring = without.key
	}
	f.Without = slices.DeleteFunc(f.Without, isExternal)
	if listed == nil {
		f.Builtins = nil
		return nil
	}
	for _, e := range f.externals {
		if !slices.Contains(listed, e.command.Name) {
			return e.key.errorf("the chain does not list %q; add it there, or to `without` to leave it out", e.command.Name)
		}
	}
	f.wiring = chain.key
	f.Builtins = slices.DeleteFunc(listed, isExternal)
	return nil
}

func isExternal(name string) bool { return !slices.Contains(recipe.Names(), name) }

// readNames reads a list of plugins. It returns nil only if there is no list.
func (f *File) readNames(list node) ([]string, error) {
	if list.isEmpty() {
		return nil, nil
	}
	names := []string{}
	for _, item := range list.asList() {
		name, err := oneOf(item, "plugin", f.names())
		if err != nil {
			return nil, err
		}
		if slices.Contains(names, name) {
			return nil, item.errorf("the plugin %q is listed twice", name)
		}
		names = append(names, name)
	}
	return names, nil
}

func (f *File) readExternals(section entry) error {
	if section.value.isEmpty() {
		return nil
	}
	if !section.value.is(ast.MappingType) {
		return section.value.errorf("`external` needs each plugin's name as a key, with its `command` under it")
	}
	dir, err := filepath.Abs(filepath.Dir(f.path))
	if err != nil {
		return err
	}
	f.wiring = section.key
	for _, plugin := range section.value.entries() {
		if _, taken := find(plugin.key.text(), f.names()); taken || plugin.key.text() == "" {
			return plugin.key.errorf("the name %q is taken; give this plugin another", plugin.key.text())
		}
		command, err := readCommand(plugin)
		if err != nil {
			return err
		}
		command.Dir = dir
		f.externals = append(f.externals, &external{key: plugin.key, command: command, settings: entry{key: plugin.key}})
	}
	return nil
}
