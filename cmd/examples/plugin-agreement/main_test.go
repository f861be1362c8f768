package main

import (
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/conformance"
	"github.com/estune/estune/pkg/remote"
)

func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "serve") {
		main()
		return
	}
	os.Exit(m.Run())
}

func TestConformance(t *testing.T) {
	conformance.Test(t, conformance.Subject{New: func() (chain.Plugin, error) { return newMonitor(settings{Interval: 3}) }})
}

func TestProgramFindsAgreementAndOutlier(t *testing.T) {
	plugin, err := remote.Start(remote.Command{Args: []string{os.Args[0], "serve"}}, []byte(`{"outlier": 20}`))
	if err != nil {
		t.Fatal(err)
	}
	defer plugin.Close()
	c, err := chain.New(plugin)
	if err != nil {
		t.Fatal(err)
	}
	grads := [][]float64{{2, 0}, {0, 0}, {60, 80}, {0, -1}}
	if _, err := c.Step(&chain.Observation{Loss: 1, BatchSize: 4, GradNormSq: 1, SampleGrads: grads}); err != nil {
		t.Fatal(err)
	}
	// The three pairs that have a direction have the cosines 0.6, 0 and −0.8.
	if got := c.Last().Signals.Number(agreement).Or(9); math.Abs(got-(0.6+0-0.8)/3) > 1e-12 {
		t.Errorf("the agreement is %g", got)
	}
	if events := c.Last().Events; len(events) != 1 || !strings.Contains(events[0].Message, "sample 3 of this batch has a gradient 50 times") {
		t.Errorf("the events are %v", events)
	}
}
