package config_test

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/schedule"
)

func load(t testing.TB, text string) (*config.File, error) {
	path := filepath.Join(t.TempDir(), "estune.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return config.Load(path)
}

func build(t testing.TB, text string) (*chain.Chain, error) {
	file, err := load(t, text)
	if err != nil {
		return nil, err
	}
	c, err := file.NewChain()
	if err == nil {
		t.Cleanup(func() { _ = c.Close() })
	}
	return c, err
}

func names(c *chain.Chain) (names []string) {
	for _, spec := range c.Specs() {
		names = append(names, spec.Name)
	}
	return names
}

const clean = `# A comment, with an é.
mode: guard
settings:
  stepsize:
    schedule: polynomial
    power: 0.25
  batchgrowth:
    max_factor: 10
  tensorboard:
    dir: Board 1
`

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := recipe.Options{Mode: recipe.Guard}
	want.Settings.StepSize.Schedule, want.Settings.StepSize.Power = schedule.Polynomial, 0.25
	want.Settings.BatchGrowth.MaxFactor, want.Settings.TensorBoard.Dir = 10, "Board 1"
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, text := range map[string]string{
		"clean":           clean,
		"BOM":             "\ufeff" + clean,
		"UTF-16":          must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(edit("\n", "\r\n"))),
		"UTF-16 BE":       must(unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(clean)),
		"Latin-1 comment": edit("é", "\xe9"),
		"CR":              edit("\n", "\r"),
		"blank lines":     edit("\n", "  \n\n"),
		"letter case":     edit("mode: guard", "Mode: GUARD", "stepsize", "StepSize", "polynomial", "Polynomial", "max_factor", "Max-Factor"),
		"decimal comma":   edit("0.25", "0,250"),
		"other spellings": edit("0.25", "25e-2", "10", "1e1"),
		"leading zero":    edit("0.25", ".25", "10", "010"),
		"quoted":          edit("0.25", `"0.25"`, "10", "'10'"),
		"document marks":  "%YAML 1.2\n---\n" + clean + "...\n",
		"empty sections":  clean + "  spike:\nexternal:\nchain:\n",
		"alias and merge": edit("schedule: polynomial", "<<: {schedule: polynomial, power: &n 10}", "max_factor: 10", "max_factor: *n"),
		"JSON": "{\n\t\"mode\": \"guard\",\n\t\"settings\": {\n\t\t\"stepsize\":{\"schedule\":\"polynomial\",\"power\":0.25},\n" +
			`"batchgrowth": {"max_factor": 10}, "tensorboard": {"dir": "Board\u00201"}}}`,
	} {
		if file, err := load(t, text); err != nil {
			t.Errorf("%s: %v", name, err)
		} else if !reflect.DeepEqual(file.Options, want) {
			t.Errorf("%s: got %+v", name, file.Options)
		}
	}
	for _, text := range []string{"", "\n", "# nothing\n", "{}", "---\n"} {
		if file, err := load(t, text); err != nil || !reflect.DeepEqual(file.Options, recipe.Options{}) {
			t.Errorf("%q: got %+v, %v", text, file, err)
		}
	}
}

func served(name string) string {
	return fmt.Sprintf("external:\n  %s:\n    command: [%q, serve]\n", name, serveCommand()[0])
}

func laughs() string {
	text := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := range 9 {
		text += fmt.Sprintf("a%d: &a%d [%s]\n", i+1, i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 9))
	}
	return text
}

func TestFaultsAreRefusedWithTheirPlace(t *testing.T) {
	const stepsize, growth = "settings:\n  stepsize:\n    schedule: cosine\n", "settings:\n  batchgrowth:\n    max_factor: "
	for text, want := range map[string]string{
		"mode: auto\r\n\r\n# a\r\nmoda: auto":     `:4:1: unknown key "moda"; the keys are mode, chain,`,
		"mode: fast":                              `:1:7: unknown mode "fast"; the modes are auto,`,
		"mode: [auto]":                            `:1:7: unknown mode a list`,
		"mode: auto\nMode: guard":                 `:2:1: the key "Mode" is already given on line 1`,
		"mode: auto\nmode: guard":                 `:2:1: not valid YAML: mapping key "mode" already defined`,
		"mode:guard":                              ":1:1: expected `key: value`, with a space after the colon",
		"My settings\nmode: guard":                `; the line is "My settings"`,
		"mode:\u00a0guard\nchain: []":             "non-breaking space",
		"mode: auto\n---\nmode: guard":            ":3:",
		"mode: !!binary x":                        ":1:7: ",
		"mode: *a":                                ":1:7: no anchor &a",
		"chain: &a [*a]":                          "no anchor &a",
		"settings:\n\tspike: {}":                  ":2:",
		`{"mode": "auto", "colour": 1}`:           `:1:18: unknown key "colour"`,
		"chain: [cap, cpa]":                       `:1:14: unknown plugin "cpa"; the plugins are`,
		"chain: [cap, cap]":                       `:1:14: the plugin "cap" is listed twice`,
		"\nchain: [cap]":                          `:2:1: plugin "cap" needs the signal`,
		"without: smoothness":                     `:1:1: plugin "`,
		"settings:\n  stepsise: {}":               `:2:3: unknown plugin "stepsise"`,
		"settings:\n  logging: {x: 1}":            `:2:13: unknown setting "x"; this plugin has none`,
		"settings: {stepsize: {power: 0,5}}":      ":1:32: a decimal comma",
		stepsize + "    powr: 1":                  `:4:5: unknown setting "powr"; the settings are`,
		stepsize + "    power: -7":                `:4:12: plugin "stepsize": power is -7`,
		stepsize + "    power: half":              `:4:12: power is "half"; it must be a finite number`,
		stepsize + "    power: .nan":              `:4:12: power is ".nan"; it must be a finite number`,
		stepsize + "    power: 1e999":             `:4:12: power is "1e999"; it must be a finite number`,
		"settings:\n  stepsize: {schedule: wavy}": `:2:24: plugin "stepsize": unknown schedule "wavy"`,
		"settings: {tensorboard: {dir: \xe9}}":    "is not in UTF-8",
		growth + "1,000":                          ":3:17: max_factor is \"1,000\", where a comma may be",
		growth + "1.000":                          ":3:17: max_factor is \"1.000\"; it must be a whole number",
		growth + "2.5":                            "it must be a whole number",
		"m\x00o\x00d\x00e\x00":                    "not text",

		"external: [a]":                                ":1:11: `external` needs",
		"external: {Cap: {command: x}}":                `:1:12: the name "Cap" is taken`,
		"external: {a: {timeout: 1s}}":                 ":1:12: the plugin \"a\" needs a `command`",
		"external: {a: {command: python3 a.py}}":       ":1:25: a command with spaces must be a list",
		"external: {a: {command: x, timeout: 5}}":      `:1:37: timeout is "5"; it must have a unit`,
		"external: {a: {command: ./absent}}":           `:1:12: plugin "a" did not start`,
		"chain: []\nexternal: {a: {command: x}}":       `:2:12: the chain does not list "a"`,
		served("a") + "settings:\n  a: {colour: red}":  `:5:7: unknown setting "colour"; the settings are builtin, mode, count`,
		served("a") + "settings:\n  a: {count: x}":     `:5:14: count is "x"`,
		served("a") + "settings:\n  a: {count: -1}":    `:5:14: plugin "a": count is -1`,
		served("a") + "settings:\n  a: {builtin: cap}": `:1:1: plugins "a" and "cap" both provide`,

		strings.Repeat("# comment\n", 7000):   "over the limit of 64 KiB",
		strings.Repeat("[", 30_000):           "nesting is over the limit of 32",
		strings.Repeat("- ", 30_000):          "nesting is over the limit of 32",
		strings.Repeat("a:\n", 20_000):        "over the limit of 10000 keys and values",
		"[" + strings.Repeat("1,", 2e4) + "]": "over the limit of 10000 keys and values",
		laughs():                              "counting what aliases stand for",
	} {
		if _, err := build(t, text); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "estune.yaml:") {
			t.Errorf("%.60q:\n got %v\nwant %s", text, err, want)
		}
	}
}

func TestChainAndWithout(t *testing.T) {
	if got := names(must(build(t, "chain: [Cap, smoothness]"))); !slices.Equal(got, []string{"smoothness", "cap"}) {
		t.Errorf("got %v", got)
	}
	// A flag may change the mode after the file is read.
	file := must(load(t, "without: [cap, unwanted]\nexternal: {unwanted: {command: ./absent}}"))
	file.Mode = recipe.Monitor
	want := slices.DeleteFunc(names(must(recipe.New(recipe.Options{Mode: recipe.Monitor}))), func(name string) bool { return name == "cap" })
	if got := names(must(file.NewChain())); !slices.Equal(got, want) {
		t.Errorf("got %v; want %v", got, want)
	}
	again, _, err := config.FromRecord(must(file.Record()), "")
	if err != nil || !slices.Equal(names(must(again.NewChain())), want) {
		t.Errorf("the record gives another chain: %v", err)
	}
}

func TestExternalPluginReplacesABuiltin(t *testing.T) {
	got := names(must(build(t, served("mine")+"without: cap\nsettings:\n  Mine: {builtin: cap, mode: AUTO}")))
	if !slices.Contains(got, "mine") || slices.Contains(got, "cap") {
		t.Errorf("got %v", got)
	}
}

func FuzzLoad(f *testing.F) {
	for _, text := range []string{clean, laughs(), served("a"), `{"chain": ["cap"], "without": []}`, "a: &a {b: |\n  c\n}\n? d\n: <<: *a"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		file, err := load(t, text)
		if err != nil {
			if strings.Contains(err.Error(), "runtime error") {
				t.Error(err)
			}
			return
		}
		again, _, err := config.FromRecord(must(file.Record()), "")
		if err != nil || file.Mode != "" && again.Mode != file.Mode || again.Settings.StepSize != file.Settings.StepSize {
			t.Errorf("its record does not read back: %v", err)
		}
	})
}
