package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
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
