// Package recipe assembles the built-in plugins into the chain that every adapter uses.
package recipe

import (
	"fmt"
	"slices"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/plugins/logging"
)

// Mode says how much of the training estune controls.
type Mode string

const (
	// Auto chooses the step size and the batch size.
	Auto Mode = "auto"
	// Guard follows the loop's own step size while that is safe, and leaves the batch alone.
	Guard Mode = "guard"
	// Monitor measures and logs, and changes nothing.
	Monitor Mode = "monitor"
)

// Modes lists the modes.
func Modes() []Mode { return []Mode{Auto, Guard, Monitor} }

// Options describes a chain. The zero value is the automatic chain, without a log.
type Options struct {
	// Mode is Auto if it is empty.
	Mode Mode
	// Builtins names the built-in plugins of the chain, in any order. If it is nil, the mode chooses them.
	Builtins []string
	// Without names built-in plugins to leave out, such as one that a plugin in Extra replaces.
	Without  []string
	Settings Settings
	// Extra plugins join the built-in ones.
	Extra []chain.Plugin
	// Logger receives the run's events, whichever plugins are named. Without one, trouble goes to standard error.
	Logger *zerolog.Logger
}

// New builds the chain.
func New(o Options) (*chain.Chain, error) {
	plugins, err := Plugins(o)
	if err != nil {
		return nil, err
	}
	c, err := chain.New(plugins...)
	if err == nil && o.Logger != nil {
		c.Warnings = nil
	}
	return c, err
}

// Plugins builds the plugins of the chain that o describes.
func Plugins(o Options) ([]chain.Plugin, error) {
	if o.Mode == "" {
		o.Mode = Auto
	}
	if !slices.Contains(Modes(), o.Mode) {
		return nil, fmt.Errorf("unknown mode %q; the modes are %v", string(o.Mode), Modes())
	}
	for _, name := range slices.Concat(o.Builtins, o.Without) {
		if !slices.Contains(Names(), name) {
			return nil, fmt.Errorf("unknown plugin %q; the built-in ones are %v", name, Names())
		}
	}
	var plugins []chain.Plugin
	for _, b := range catalogue {
		if !o.has(b) {
			continue
		}
		plugin, err := b.build(&o)
		if err != nil {
			return nil, fmt.Errorf("plugin %q: %w", b.name, err)
		}
		plugins = append(plugins, plugin)
	}
	return append(plugins, o.Extra...), nil
}

func (o *Options) has(b builtin) bool {
	switch {
	case b.name == logging.Name && o.Logger != nil:
		return true
	case slices.Contains(o.Without, b.name):
		return false
	case o.Builtins == nil:
		return b.isDefault(o)
	}
	return slices.Contains(o.Builtins, b.name)
}
