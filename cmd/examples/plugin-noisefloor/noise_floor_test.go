//go:build unix

package noisefloor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/conformance"
)

// load reads the example's configuration, with the tests' Python first on the path.
func load(t *testing.T) conformance.Subject {
	python := os.Getenv("ESTUNE_TEST_PYTHON")
	if python == "" {
		t.Skip("ESTUNE_TEST_PYTHON is not set")
	}
	t.Setenv("PATH", filepath.Dir(python)+":"+os.Getenv("PATH"))
	t.Setenv("PYTHONPATH", "../../../pkg/remote/python")
	file, err := config.Load("estune.yaml")
	if err != nil {
		t.Fatal(err)
	}
	subject, err := file.Subject("noisefloor")
	if err != nil {
		t.Fatal(err)
	}
	return subject
}

func TestConformance(t *testing.T) {
	if testing.Short() {
		t.Skip("it starts Python some thirty times")
	}
	conformance.Test(t, load(t))
}

func TestStopsOnlyAtTheFloor(t *testing.T) {
	const steps = 2000
	for name, c := range map[string]struct {
		simulation conformance.Simulation
		stops      bool
	}{
		"at the floor":     {conformance.Simulation{OwnStepSize: 0.05}, true},
		"still descending": {conformance.Simulation{OwnStepSize: 0.0005}, false},
		"annealing": {conformance.Simulation{Distort: func(step int, o *chain.Observation) {
			o.OwnStepSize = chain.Known(0.05 * (1 - float64(step)/steps))
		}}, false},
	} {
		t.Run(name, func(t *testing.T) {
			plugin, err := load(t).New()
			if err != nil {
				t.Fatal(err)
			}
			run, err := chain.New(plugin)
			if err != nil {
				t.Fatal(err)
			}
			defer run.Close()
			var d chain.Decision
			for run.Steps() < steps && !d.Stop {
				if d, err = c.simulation.Step(run); err != nil || run.Err() != nil {
					t.Fatal(err, run.Err())
				}
			}
			if d.Stop != c.stops || d.Stop && (run.Steps() < 800 || !strings.Contains(d.StopReason, "has not fallen for")) {
				t.Errorf("after %d steps: %+v", run.Steps(), d)
			}
		})
	}
}
