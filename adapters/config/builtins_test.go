package config_test

import (
	"bytes"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/conformance"
	"github.com/estune/estune/pkg/remote"
)

type servedSettings struct {
	Builtin string      `json:"builtin"`
	Mode    recipe.Mode `json:"mode"`
	Count   int         `json:"count"`
}

// TestMain doubles as a plugin program that serves any built-in.
func TestMain(m *testing.M) {
	if !slices.Contains(os.Args, "serve") {
		os.Exit(m.Run())
	}
	remote.Serve(func(s servedSettings) (chain.Plugin, error) {
		if s.Count < 0 {
			return nil, fmt.Errorf("count is %d; it cannot be negative", s.Count)
		}
		subject, err := (&config.File{Options: recipe.Options{Mode: s.Mode}}).Subject(s.Builtin)
		if err != nil {
			return nil, err
		}
		return subject.New()
	})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func serveCommand() []string { return []string{must(os.Executable()), "serve"} }

func TestEveryBuiltinConforms(t *testing.T) {
	for _, mode := range recipe.Modes() {
		for _, name := range recipe.Names() {
			t.Run(string(mode)+"/"+name, func(t *testing.T) {
				if testing.Short() && mode != recipe.Auto {
					t.Skip("short")
				}
				t.Chdir(t.TempDir())
				conformance.Test(t, must((&config.File{Options: recipe.Options{Mode: mode}}).Subject(name)))
			})
		}
	}
}

// The whole chain runs out of process, and half way it is saved and resumed in new processes.
func TestBuiltinsDecideAlikeOutOfProcess(t *testing.T) {
	for _, mode := range recipe.Modes() {
		t.Run(string(mode), func(t *testing.T) {
			t.Chdir(t.TempDir())
			start := func() *chain.Chain {
				var plugins []chain.Plugin
				for _, name := range recipe.Names() {
					settings := fmt.Appendf(nil, `{"builtin": %q, "mode": %q}`, name, mode)
					plugins = append(plugins, must(remote.Start(remote.Command{Args: serveCommand()}, settings)))
				}
				return must(chain.New(plugins...))
			}
			local, far := must(recipe.New(recipe.Options{Mode: mode, Builtins: recipe.Names()})), start()
			defer func() { _, _ = local.Close(), far.Close() }()
			here := conformance.Simulation{Budget: 8000, Optimizer: chain.Optimizer{Momentum: 0.9}, Distort: func(step int, o *chain.Observation) {
				o.NonFinite = step == 20
				if step == 90 {
					o.GradNormSq *= 1e12
				}
			}}
			there := here
			for step := range 400 {
				if step == 200 {
					state := must(far.Save())
					if !bytes.Equal(state, must(local.Save())) {
						t.Error("the saved states differ")
					}
					if err := far.Close(); err != nil {
						t.Fatal(err)
					}
					far = start()
					if err := far.Restore(state); err != nil {
						t.Fatal(err)
					}
				}
				want, got := must(here.Step(local)), must(there.Step(far))
				if got != want || !reflect.DeepEqual(seen(far), seen(local)) {
					t.Fatalf("step %d:\n got %+v %v\nwant %+v %v", step, got, seen(far), want, seen(local))
				}
			}
			if err := far.Err(); err != nil {
				t.Error(err)
			}
		})
	}
}

func seen(c *chain.Chain) []any {
	return []any{slices.Collect(c.Last().Signals.All()), append([]chain.Event(nil), c.Last().Events...)}
}

func TestEveryBuiltinSettingIsDocumentedAndReachable(t *testing.T) {
	listed := 0
	for _, d := range must((&config.File{}).Describe()) {
		if d.Doc == "" {
			t.Errorf("%s has no Doc", d.Name)
		}
		if len(d.Settings) > 0 {
			listed++
		}
		for _, s := range d.Settings {
			if s.Doc == "" || s.Name != strings.ToLower(s.Name) {
				t.Errorf("%s.%s needs a doc tag and a lower-case json tag", d.Name, s.Name)
			}
		}
	}
	if want := reflect.TypeFor[recipe.Settings]().NumField(); listed != want {
		t.Errorf("%d plugins have settings, but recipe.Settings has %d fields; each needs its plugin's name as its json tag", listed, want)
	}
}
