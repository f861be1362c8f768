package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/estune/estune/"

// TestImportsPointInward checks what each package links, tests aside.
func TestImportsPointInward(t *testing.T) {
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	const gomlx, grpc = "github.com/gomlx/", "google.golang.org/grpc"
	forbidden := map[string][]string{
		"pkg/":            {module + "plugins/", module + "adapters/", module + "cmd/", gomlx},
		"pkg/chain":       {"github.com/", "golang.org/", "gonum.org/", "google.golang.org/"},
		"plugins/":        {module + "plugins/", module + "adapters/", module + "cmd/", gomlx, grpc},
		"adapters/":       {module + "cmd/"},
		"adapters/loop":   {gomlx, grpc},
		"adapters/recipe": {gomlx, grpc},
		"adapters/gomlx":  {grpc},
	}
	for from, targets := range forbidden {
		checked := 0
		for line := range strings.Lines(string(listing)) {
			fields := strings.Fields(line)
			if inFolder := strings.HasSuffix(from, "/") && strings.HasPrefix(line, module+from); !inFolder && fields[0] != module+from {
				continue
			}
			checked++
			for _, dependency := range fields[1:] {
				if !strings.HasPrefix(dependency, fields[0]+"/internal/") && slices.ContainsFunc(targets, func(prefix string) bool { return strings.HasPrefix(dependency, prefix) }) {
					t.Errorf("%s links %s", fields[0], dependency)
				}
			}
		}
		if checked == 0 {
			t.Errorf("no package matches %q", from)
		}
	}
}
