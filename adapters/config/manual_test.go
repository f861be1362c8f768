package config_test

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/config"
)

const manualPath = "../../docs/configuration.md"

var update = flag.Bool("update", false, "rewrite the manual's tables of plugins and settings")

func TestManualListsTheBuiltins(t *testing.T) {
	plugins, settings := "| Plugin | Role | In modes | What it does |\n|---|---|---|---|\n", "| Setting | Type | Meaning |\n|---|---|---|\n"
	cell := strings.NewReplacer("|", `\|`, "*", `\*`).Replace
	for _, d := range must((&config.File{}).Describe()) {
		modes := strings.ReplaceAll(strings.Trim(fmt.Sprint(d.Modes), "[]"), " ", ", ")
		plugins += fmt.Sprintf("| `%s` | %s | %s | %s |\n", d.Name, strings.ReplaceAll(string(d.Role), "_", " "), modes, cell(d.Doc))
		for _, s := range d.Settings {
			settings += fmt.Sprintf("| `%s.%s` | %s | %s |\n", d.Name, s.Name, s.Kind, cell(s.Doc))
		}
	}
	manual := string(must(os.ReadFile(manualPath)))
	generated := regexp.MustCompile(`(?s)-update -->\n(.*)<!-- End`).FindStringSubmatchIndex(manual)
	want := manual[:generated[2]] + "\n" + plugins + "\n" + settings + "\n" + manual[generated[3]:]
	if *update {
		if err := os.WriteFile(manualPath, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if manual != want {
		t.Error("docs/configuration.md is out of date; run: go test ./adapters/config -run Manual -update")
	}
}

func TestManualExamplesLoad(t *testing.T) {
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(string(must(os.ReadFile(manualPath))), -1)
	if len(examples) == 0 {
		t.Fatal("the manual has no examples")
	}
	for _, example := range examples {
		file, err := load(t, example[1])
		if err == nil && len(file.Externals()) == 0 {
			_, err = file.NewChain()
		}
		if err != nil {
			t.Error(err)
		}
	}
}
