package run

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/runlog"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want %q", err, part)
		}
	}
}

func readFile(t testing.TB, path ...string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	check(t, err)
	return string(content)
}

// tinyData writes noisy 8×8 pictures of four classes, each with its own bright quarter, in MNIST's layout.
func tinyData(t testing.TB, seed uint64) string {
	folder := t.TempDir()
	for split, count := range map[string]uint32{"train": 300, "t10k": 40} {
		random := rand.New(rand.NewPCG(seed, uint64(count)))
		images, _ := binary.Append(nil, binary.BigEndian, []uint32{0x803, count, 8, 8})
		labels, _ := binary.Append(nil, binary.BigEndian, []uint32{0x801, count})
		for i := range int(count) {
			labels = append(labels, byte(i%4))
			for pixel := range 64 {
				level := random.IntN(200)
				if pixel/16 == i%4 {
					level += 40
				}
				images = append(images, byte(level))
			}
		}
		check(t, os.WriteFile(filepath.Join(folder, split+"-images-idx3-ubyte"), images, 0o644))
		check(t, os.WriteFile(filepath.Join(folder, split+"-labels-idx1-ubyte"), labels, 0o644))
	}
	return folder
}

func tinySettings(t testing.TB) Settings {
	return Settings{Model: mlp, Width: 8, Data: tinyData(t, 1), Batch: 4, Steps: 60}
}

func mustTrain(t *testing.T, o Options) *Summary {
	t.Helper()
	summary, err := Train(t.Context(), o)
	check(t, err)
	return summary
}

// interruptAt trains up to a step, as if a signal came there.
func interruptAt(t *testing.T, step int, o Options) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	o.Observe = func(_ context.Context, m Moment) error {
		if m.Step == step {
			cancel()
		}
		return nil
	}
	if _, err := Train(ctx, o); !errors.Is(err, ErrInterrupted) {
		t.Fatalf("got %v, want an interruption", err)
	}
}

// incidental is all in which the logs and summaries of two equal runs may differ.
var incidental = regexp.MustCompile(`"(seconds|name|time)": ?[^,}]*`)

// wantSameEnd compares the logs, the summaries and every variable of two finished runs.
func wantSameEnd(t *testing.T, got, want string) {
	t.Helper()
	for _, name := range []string{LogFile, SummaryFile} {
		lines := func(folder string) []string {
			return strings.Split(incidental.ReplaceAllString(readFile(t, folder, name), ""), "\n")
		}
		gotLines, wantLines := lines(got), lines(want)
		for i := range min(len(gotLines), len(wantLines)) {
			if gotLines[i] != wantLines[i] {
				t.Fatalf("line %d of %s is\n%s\nwant\n%s", i+1, name, gotLines[i], wantLines[i])
			}
		}
		if len(gotLines) != len(wantLines) {
			t.Fatalf("%s has %d lines, want %d", name, len(gotLines), len(wantLines))
		}
	}
	gotVariables := finalVariables(t, got)
	for path, v := range finalVariables(t, want) {
		if other, ok := gotVariables[path]; !ok || !other.value.Equal(v.value) {
			t.Errorf("the variable %s differs", path)
		}
	}
}

func finalVariables(t *testing.T, folder string) map[string]variable {
	saved, err := readCheckpoint(filepath.Join(folder, checkpointFile))
	check(t, err)
	variables := map[string]variable{}
	for _, v := range saved.Variables {
		variables[v.Path] = v
	}
	return variables
}

// eachStep visits the updates of a log, and checks that each is there once.
func eachStep(t *testing.T, summary *Summary, visit func(*runlog.Step)) {
	t.Helper()
	var count int64
	for record, err := range runlog.NewReader(strings.NewReader(readFile(t, summary.Folder, LogFile))).All() {
		check(t, err)
		if record.Event == runlog.EventStep {
			if record.Step.Step != count {
				t.Fatalf("line %d has step %d, want %d", record.Line, record.Step.Step+1, count+1)
			}
			count++
			visit(record.Step)
		}
	}
	if count != summary.Updates {
		t.Errorf("the log has %d steps, want %d", count, summary.Updates)
	}
}
