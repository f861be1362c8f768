package recipe_test

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
)

func build(t *testing.T, o recipe.Options) (c *chain.Chain, names []string) {
	t.Helper()
	c, err := recipe.New(o)
	if err != nil {
		t.Fatal(err)
	}
	for _, spec := range c.Specs() {
		names = append(names, spec.Name)
	}
	return c, names
}

func TestWithoutLeavesOutAnyPluginButTheLog(t *testing.T) {
	_, got := build(t, recipe.Options{Builtins: []string{"spike", "progress"}, Without: []string{"spike", "logging"}, Logger: new(zerolog.Nop())})
	if !slices.Equal(got, []string{"progress", "logging"}) {
		t.Errorf("the chain is %v", got)
	}
	for name, want := range map[string]string{"step_size": `unknown plugin "step_size"`, "smoothness": `needs the signal "L"`} {
		if _, err := recipe.New(recipe.Options{Without: []string{name}}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("without %s: got %v, want %s", name, err, want)
		}
	}
}

func TestTheLogSaysWhatWasReplaced(t *testing.T) {
	var log bytes.Buffer
	c, ran := build(t, recipe.Options{Without: []string{"stepsize"}, Extra: []chain.Plugin{halving{}}, Logger: new(zerolog.New(&log))})
	if _, err := c.Step(&chain.Observation{BatchSize: 1}); err != nil {
		t.Fatal(err)
	}
	var first struct{ Chain recipe.Record }
	if err := json.NewDecoder(&log).Decode(&first); err != nil {
		t.Fatal(err)
	}
	_, replayed := build(t, first.Chain.Options())
	want := slices.DeleteFunc(ran, func(name string) bool { return name == "halving" || name == "logging" })
	if !slices.Equal(replayed, want) || !slices.Equal(first.Chain.Others, []string{"halving"}) {
		t.Errorf("the record %+v gives %v, want %v", first.Chain, replayed, want)
	}
}

func TestARecordMayBeWithoutAnExternalPlugin(t *testing.T) {
	if _, got := build(t, recipe.Record{Without: []string{"mine", "cap"}}.Options()); slices.Contains(got, "cap") {
		t.Errorf("the chain is %v", got)
	}
}
