package config

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"unicode"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/settings"
)

// builtinSettings lists the settings of a built-in plugin.
func builtinSettings(name string) []settings.Setting {
	for field := range reflect.TypeFor[recipe.Settings]().Fields() {
		if settings.Name(field) == name {
			return settings.Describe(field.Type)
		}
	}
	return nil
}

// readSettings checks the built-in plugins' settings. Those of an external plugin wait until it has described them.
func (f *File) readSettings(section node) error {
	blocks, err := section.fields("plugin", f.names())
	if err != nil {
		return err
	}
	for _, name := range recipe.Names() {
		if block := blocks[name]; !block.value.isEmpty() {
			if err := f.readBuiltin(name, block); err != nil {
				return err
			}
		}
	}
	for _, e := range f.externals {
		if block, ok := blocks[e.command.Name]; ok {
			e.settings = block
		}
	}
	return nil
}

func (f *File) readBuiltin(name string, block entry) error {
	values, err := settingsJSON(block.value, builtinSettings(name))
	if err != nil {
		return err
	}
	if err := json.Unmarshal(fmt.Appendf(nil, "{%q:%s}", name, values), &f.Settings); err != nil {
		return blame(block, err)
	}
	built, err := buildBuiltin(f.Options, name)
	if err != nil {
		return blame(block, err)
	}
	return closeAll([]chain.Plugin{built})
}

// settingsJSON checks a plugin's block against the settings that it takes, and returns it as a JSON object.
func settingsJSON(block node, known []settings.Setting) ([]byte, error) {
	names := make([]string, len(known))
	for i, s := range known {
		names[i] = s.Name
	}
	fields, err := block.fields("setting", names)
	if err != nil {
		return nil, err
	}
	values := map[string]any{}
	for _, s := range known {
		if value := fields[s.Name].value; !value.isEmpty() {
			if values[s.Name], err = value.as(s); err != nil {
				return nil, err
			}
		}
	}
	return json.Marshal(values)
}

// blame places a plugin's refusal at the first setting that it names, or else at the plugin.
func blame(block entry, refusal error) error {
	words := strings.FieldsFunc(refusal.Error(), func(r rune) bool { return r != '_' && !unicode.IsLetter(r) && !unicode.IsDigit(r) })
	for _, word := range words {
		for _, e := range block.value.entries() {
			if fold(e.key.text()) == fold(word) {
				return e.value.errorf("%w", refusal)
			}
		}
	}
	return block.key.errorf("%w", refusal)
}
