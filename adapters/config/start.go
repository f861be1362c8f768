package config

import (
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote"
	"github.com/estune/estune/pkg/settings"
)

const maxTimeout = 24 * time.Hour

func readCommand(plugin entry) (command remote.Command, err error) {
	command.Name = plugin.key.text()
	fields, err := plugin.value.fields("key", []string{"command", "timeout"})
	if err != nil {
		return command, err
	}
	line := fields["command"].value
	if line.isEmpty() || len(line.asList()) == 0 {
		return command, plugin.key.errorf("the plugin %q needs a `command`", command.Name)
	}
	if strings.ContainsAny(line.text(), " \t\n") {
		return command, line.errorf("a command with spaces must be a list, such as [python3, plugin.py]; no shell reads it")
	}
	for _, arg := range line.asList() {
		if !arg.isScalar() {
			return command, arg.errorf("each part of a command must be text")
		}
		command.Args = append(command.Args, arg.text())
	}
	if value := fields["timeout"].value; !value.isEmpty() {
		command.Timeout, err = time.ParseDuration(withDecimalPoint(strings.ToLower(strings.ReplaceAll(value.text(), " ", ""))))
		if err != nil || command.Timeout < time.Millisecond || command.Timeout > maxTimeout {
			return command, value.errorf("timeout is %s; it must have a unit, as in 500ms or 30s, and be between 1ms and 24h", value)
		}
	}
	return command, nil
}

// NewChain starts the external plugins and builds the chain. Closing the chain stops them.
func (f *File) NewChain() (*chain.Chain, error) {
	options, err := f.Start()
	if err != nil {
		return nil, err
	}
	c, err := recipe.New(options)
	if err != nil {
		return nil, errors.Join(err, closeAll(options.Extra[len(f.Extra):]))
	}
	return c, nil
}

// Start starts the external plugins, and returns the whole chain's options, for an adapter that builds the chain
// itself. Closing that chain stops them.
func (f *File) Start() (options recipe.Options, err error) {
	options = f.Options
	var started []chain.Plugin
	defer func() {
		if err != nil {
			options, err = recipe.Options{}, errors.Join(f.locate(err), closeAll(started))
		}
	}()
	for _, e := range f.externals {
		plugin, _, err := f.start(e)
		if err != nil {
			return options, err
		}
		started = append(started, plugin)
	}
	options.Extra = slices.Concat(f.Extra, started)
	return options, f.checkWiring(options)
}

// buildBuiltins builds the built-in plugins of a chain for a look at them. They write nothing until they take a step.
func buildBuiltins(o recipe.Options) ([]chain.Plugin, error) {
	return recipe.Plugins(recipe.Options{Mode: o.Mode, Builtins: o.Builtins, Without: o.Without, Settings: o.Settings})
}

func (f *File) checkWiring(options recipe.Options) error {
	if f.wiring.Node == nil {
		return nil
	}
	builtins, err := buildBuiltins(options)
	if err != nil {
		return err
	}
	if _, err := chain.New(slices.Concat(builtins, options.Extra)...); err != nil {
		return errors.Join(f.wiring.errorf("%w", err), closeAll(builtins))
	}
	return closeAll(builtins)
}

func (f *File) start(e *external) (remote.Plugin, []settings.Setting, error) {
	command := e.command
	command.Output, command.WaitForSink = f.PluginOutput, f.WaitForSinks
	process, err := remote.Launch(command)
	if err != nil {
		return nil, nil, e.key.errorf("%w", err)
	}
	values, err := settingsJSON(e.settings.value, process.Settings())
	if err != nil {
		process.Stop()
		return nil, nil, err
	}
	plugin, err := process.Configure(values)
	if err != nil {
		return nil, nil, blame(e.settings, err)
	}
	return plugin, process.Settings(), nil
}

func closeAll(plugins []chain.Plugin) (err error) {
	for _, p := range plugins {
		if closer, ok := p.(io.Closer); ok {
			err = errors.Join(err, closer.Close())
		}
	}
	return err
}
