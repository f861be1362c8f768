package main

import (
	"os"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/diff"
)

func TestItLearnsWithoutARate(t *testing.T) {
	if accuracy, err := run(300); err != nil || accuracy < 0.75 {
		t.Errorf("the accuracy is %v; %v", accuracy, err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return text
}

// The manual must show every line that changes.
func TestAtMostFiveLinesChange(t *testing.T) {
	changes := string(diff.Diff("before", read(t, "../gomlx-before/main.go"), "after", read(t, "main.go")))
	manual := string(read(t, "../../../docs/gomlx.md"))
	// A run of changed lines counts as its longer side.
	var changed, removed, added int
	for line := range strings.Lines(changes + " ") {
		switch {
		case strings.HasPrefix(line, "-\t"):
			removed++
		case strings.HasPrefix(line, "+\t"):
			added++
		case strings.HasPrefix(line, " "):
			changed, removed, added = changed+max(removed, added), 0, 0
			continue
		case strings.HasPrefix(line, "--- "), strings.HasPrefix(line, "+++ "), strings.HasPrefix(line, "@@"), strings.HasPrefix(line, "diff "):
			continue
		default:
			t.Errorf("a declaration changes: %s", line)
		}
		if !strings.Contains(manual, line) {
			t.Errorf("the manual lacks the line %q", line)
		}
	}
	if changed == 0 || changed > 5 {
		t.Errorf("%d lines change:\n%s", changed, changes)
	}
}
