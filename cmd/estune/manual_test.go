package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/settings"
)

// manual maps each page's path to its text.
func manual(t *testing.T) map[string]string {
	t.Helper()
	paths, err := filepath.Glob("../../docs/*.md")
	if err != nil || len(paths) == 0 {
		t.Fatal("no pages", err)
	}
	pages := map[string]string{}
	for _, path := range append(paths, "../../README.md") {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		pages[filepath.Clean(path)] = string(text)
	}
	return pages
}

// commandLines returns the arguments of each estune command that a page shows, up to any redirection.
func commandLines(page string) (lines [][]string) {
	for _, match := range regexp.MustCompile(`(?m)^estune ([a-z]+\b[^|<>#\n]*)`).FindAllStringSubmatch(shellBlocks(page), -1) {
		lines = append(lines, strings.Fields(match[1]))
	}
	return lines
}

func shellBlocks(page string) string {
	blocks := regexp.MustCompile("(?s)```sh\n.*?```").FindAllString(page, -1)
	return strings.ReplaceAll(strings.Join(blocks, "\n"), "\\\n", " ")
}

func TestTheManualsCommandsParse(t *testing.T) {
	for path, page := range manual(t) {
		for _, line := range commandLines(page) {
			cmd, arguments, err := newRootCommand().Find(line)
			if err == nil {
				err = cmd.ParseFlags(arguments)
			}
			if err != nil {
				t.Errorf("%s: estune %s: %v", path, strings.Join(line, " "), err)
			}
		}
	}
}

func TestGettingStartedRuns(t *testing.T) {
	if testing.Short() {
		t.Skip("trains twice")
	}
	folder := t.TempDir()
	for _, line := range commandLines(manual(t)[filepath.Clean("../../docs/getting-started.md")]) {
		cmd := exec.Command("estune", line...)
		cmd.Dir = folder
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("estune %v: %v\n%s", line, err, output)
		}
	}
	if log, err := os.ReadFile(filepath.Join(folder, "reckless", "run.jsonl")); err != nil || !strings.Contains(string(log), `"step_rule":"guard"`) {
		t.Errorf("the guard did not act; error %v", err)
	}
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	pages := manual(t)
	for path, page := range pages {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`).FindAllStringSubmatch(page, -1) {
			target := path
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			heading := regexp.MustCompile(`(?im)^#+ ` + strings.ReplaceAll(link[2], "-", `\W+`) + `$`)
			if _, err := os.Stat(target); err != nil || link[2] != "" && !heading.MatchString(pages[target]) {
				t.Errorf("%s: the link %s leads nowhere", path, link[0])
			}
		}
	}
}

// mustList checks that one of the pages has each name as code, in a row of a table.
func mustList(t *testing.T, names []string, pages ...string) {
	t.Helper()
	var rows string
	for _, page := range pages {
		rows += strings.Join(regexp.MustCompile(`(?m)^\|.*`).FindAllString(manual(t)[filepath.Join("../../docs", page)], -1), "")
	}
	for _, name := range names {
		if !strings.Contains(rows, "`"+name+"`") {
			t.Errorf("no table of %v lists `%s`", pages, name)
		}
	}
}

func TestTheManualListsEveryEvent(t *testing.T) {
	// An event is named by a constant, or in the call that emits it.
	naming := regexp.MustCompile(`(?:\b[eE]vent[A-Z]\w* += |\.(?:Emit|Note|NoteOnce|say_once)\(\s*)"(\w+)"`)
	var events []string
	for _, folder := range []string{"pkg", "plugins", "adapters", "cmd/internal"} {
		err := filepath.WalkDir(filepath.Join("../..", folder), func(path string, _ fs.DirEntry, err error) error {
			if extension := filepath.Ext(path); err != nil || extension != ".go" && extension != ".py" ||
				strings.HasSuffix(path, "_test.go") || filepath.Base(filepath.Dir(path)) == "tests" {
				return err
			}
			source, err := os.ReadFile(path)
			for _, match := range naming.FindAllSubmatch(source, -1) {
				events = append(events, string(match[1]))
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, known := range []string{chain.EventRecovery, "overrun", "batch_size_unknown"} {
		if !slices.Contains(events, known) {
			t.Errorf("the search of the source misses %q", known)
		}
	}
	mustList(t, events, "logs.md")
}

func jsonNames(structs ...any) (names []string) {
	for _, value := range structs {
		for _, field := range settings.Describe(reflect.TypeOf(value)) {
			names = append(names, field.Name)
		}
	}
	return names
}

func TestTheManualListsEveryFieldOfAStep(t *testing.T) {
	var log bytes.Buffer
	c, err := recipe.New(recipe.Options{Builtins: slices.DeleteFunc(recipe.Names(), func(name string) bool { return name == "tensorboard" }), Logger: new(zerolog.New(&log))})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := c.Step(&chain.Observation{Loss: 1, BatchSize: 2, GradNormSq: 1, Parts: 2, PartNormSq: chain.Known(3)}); err != nil {
		t.Fatal(err)
	}
	var step map[string]any
	if err := json.NewDecoder(&log).Decode(&step); err != nil {
		t.Fatal(err)
	}
	delete(step, "level")
	delete(step, "event")
	// One step does not have every field, so the types and the plugins supply the rest.
	fields := slices.AppendSeq(jsonNames(chain.Decision{}, chain.NoiseSample{}), maps.Keys(step))
	for _, spec := range c.Specs() {
		for _, signal := range spec.Provides {
			fields = append(fields, signal.Name())
		}
	}
	mustList(t, fields, "logs.md")
	mustList(t, jsonNames(chain.Observation{}, chain.Probe{}, chain.Raw{}), "pipe.md")
	mustList(t, jsonNames(chain.Optimizer{}), "pipe.md", "logs.md")
}

// The programs are laid over the module as packages, so that one build takes them all and nothing is written into it.
func TestTheManualsProgramsCompile(t *testing.T) {
	folder, overlay := t.TempDir(), map[string]string{}
	var packages []string
	for path, page := range manual(t) {
		for i, program := range regexp.MustCompile("(?s)```go\n(package main\n.*?)```").FindAllStringSubmatch(page, -1) {
			name := fmt.Sprintf("%s-%d", filepath.Base(path), i)
			source := filepath.Join(folder, name+".go")
			if err := os.WriteFile(source, []byte(program[1]), 0o644); err != nil {
				t.Fatal(err)
			}
			overlay[filepath.Join(name, "main.go")], packages = source, append(packages, "./"+name)
		}
	}
	if len(packages) < 2 {
		t.Fatalf("the manual's programs are %v; it should have a loop and a plugin", packages)
	}
	replacements, err := json.Marshal(map[string]any{"Replace": overlay})
	if err == nil {
		err = os.WriteFile(filepath.Join(folder, "overlay.json"), replacements, 0o644)
	}
	if err != nil {
		t.Fatal(err)
	}
	if output, err := exec.Command("go", append([]string{"build", "-overlay", filepath.Join(folder, "overlay.json")}, packages...)...).CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}
