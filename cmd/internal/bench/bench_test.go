package bench

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/adapters/recipe"
)

func quickOptions(t *testing.T, tasks ...string) Options {
	t.Helper()
	images, err := data.FashionSample()
	if err != nil {
		t.Fatal(err)
	}
	text, err := data.TextSample()
	if err != nil {
		t.Fatal(err)
	}
	return Options{
		Images: images, Text: text, Tasks: tasks, Seeds: 1, Dir: t.TempDir(), Progress: io.Discard,
		Recipe: func(mode recipe.Mode) (recipe.Options, error) { return recipe.Options{Mode: mode}, nil },
	}
}

func TestDefaultsKeepUpWithTheSweep(t *testing.T) {
	if testing.Short() {
		t.Skip("trains many times")
	}
	options := quickOptions(t, "large-floor", "negative-loss", "sparse-embeddings")
	options.Seeds = 2
	table, err := Run(t.Context(), options)
	if err != nil {
		t.Fatal(err)
	}
	// One seed of these tasks varies by 5% or more.
	bounds := map[string]float64{
		"auto": 1.15, "unknown-length": 1.5, "growth": 1.25, "guard-1": 1.1, "guard-10": 1.5, "guard-100": 1.3, "guard-1000": 1.3,
	}
	for _, row := range table.Rows {
		for method, bound := range bounds {
			if ratio := row.Ratio(method); !(ratio > 0 && ratio <= bound) {
				t.Errorf("%s on %s ended at %.3f times the sweep's best, over %g", method, row.Task, ratio, bound)
			}
		}
	}
	if sparse := table.Rows[2]; sparse.Methods["growth"].Updates > sparse.Best.Updates/2 {
		t.Errorf("growth made %g updates of %g on a noisy task", sparse.Methods["growth"].Updates, sparse.Best.Updates)
	}
}

func TestEveryTaskBuildsAndItsLossFalls(t *testing.T) {
	if testing.Short() {
		t.Skip("trains many times")
	}
	options := quickOptions(t)
	sources, err := newSources(options.Images, options.Text)
	if err != nil {
		t.Fatal(err)
	}
	for _, task := range tasks {
		task.pretraining = nil
		var losses [2]float64
		for i, steps := range []int{1, 150} {
			task.Steps = steps
			c := contest{options: &options, task: &task}
			var r Result
			if err := c.prepare(sources); err != nil {
				t.Fatal(task.Name, err)
			}
			own := rates{peak: 1e-9}
			if steps > 1 {
				own.peak = 0.01
			}
			if err := c.run(method{Name: cosineSweep}, own, &r); err != nil {
				t.Fatal(task.Name, err)
			}
			c.backend.Finalize()
			losses[i] = r.Loss
		}
		if !(0 < losses[1] && losses[1] < losses[0]) {
			t.Errorf("%s: the loss above its floor went from %g to %g", task.Name, losses[0], losses[1])
		}
	}
}

func TestSweepsAreKeptAcrossACutOffRun(t *testing.T) {
	options := quickOptions(t, "least-squares")
	options.Methods = []string{"auto"}
	path := filepath.Join(options.Dir, "results.jsonl")
	var tables [2]bytes.Buffer
	var sweeps [2]int
	for i := range tables {
		table, err := Run(t.Context(), options)
		if err != nil {
			t.Fatal(err)
		}
		if err := table.Write(&tables[i]); err != nil {
			t.Fatal(err)
		}
		content, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		sweeps[i] = strings.Count(string(content), `"sweep"`)
		if err := os.WriteFile(path, content[:len(content)-9], 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if sweeps[0] < 5 || sweeps[1] != sweeps[0] || tables[0].String() != tables[1].String() {
		t.Errorf("sweep runs %v; tables:\n%s\n%s", sweeps, &tables[0], &tables[1])
	}
}
