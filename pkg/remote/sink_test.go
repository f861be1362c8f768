package remote

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/estune/estune/pkg/chain"
)

func TestSinkSeesEveryStepBeforeItsStateIsSaved(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{}, puppetSettings{Role: chain.Sink})
	r.Note("hello", "bad \xff byte")
	for range 100 {
		r.step()
	}
	if s := r.state(); s.Steps != 100 || s.LastStep != 99 || !slices.Equal(s.Events, []string{"hello: bad \uFFFD byte"}) {
		t.Errorf("its state is %+v", s)
	}
	resumed := newRig(t, Command{}, puppetSettings{Role: chain.Sink})
	if err := resumed.Restore(must(r.Save())); err != nil {
		t.Fatal(err)
	}
	if resumed.step(); resumed.state().Steps != 101 {
		t.Errorf("after Restore its state is %+v", resumed.state())
	}
	if err := r.Close(); err != nil {
		t.Error(err)
	}
	r.expectGone(t)
}

// The sink cannot answer until the gate opens, so the test ends only if neither steps nor checkpoints wait for it.
func TestStuckSinkNeverStallsTraining(t *testing.T) {
	t.Parallel()
	gate := filepath.Join(t.TempDir(), "gate")
	r := newRig(t, Command{Timeout: time.Hour, WaitForSink: true}, puppetSettings{Role: chain.Sink, Gate: gate})
	const backlog = 200
	r.plugin = newSink(r.plugin.(*remotePlugin), backlog)
	r.Chain = must(chain.New(r.plugin))
	queue := r.plugin.(*sink).queue
	r.step()
	eventually(t, "the sink has its first step", func() bool { return len(queue) == 0 })
	const missed = 50
	for step := range backlog + missed {
		if step == backlog+10 {
			r.Note("late", "in a missed step")
		}
		r.step()
	}
	if _, err := r.Save(); err != nil || !strings.Contains(r.output.String(), "an earlier state") {
		t.Errorf("Save: %v; printed %q", err, r.output)
	}
	if err := os.WriteFile(gate, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the sink catches up", func() bool { return len(queue) == 0 })
	r.step()
	want := []string{"late: in a missed step", fmt.Sprintf("steps_missed: this sink fell behind and missed %d steps", missed)}
	if s := r.state(); s.Steps != backlog+2 || !slices.Equal(s.Events, want) {
		t.Errorf("its state is %+v", s)
	}
	expectError(t, r.Close(), fmt.Sprintf("missed %d steps", missed))
}

func TestSinkIsQueuedByDefault(t *testing.T) {
	t.Parallel()
	gate := filepath.Join(t.TempDir(), "gate")
	r := newRig(t, Command{Timeout: shortTimeout}, puppetSettings{Role: chain.Sink, Gate: gate})
	if r.step(); r.Err() != nil {
		t.Errorf("the step waited for the sink: %v", r.Err())
	}
}

func TestFailedSinkIsNamed(t *testing.T) {
	for fault, cause := range map[string]string{"exit": "exit status 7", "hang": "did not answer", "nonsense": "cannot set the step size"} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, Command{Timeout: timeoutFor(fault)}, puppetSettings{Role: chain.Sink, Fault: fault, At: 2})
			eventually(t, "the failure shows", func() bool { return r.step().StepSize != 10 || r.Err() != nil })
			expectError(t, r.Err(), `plugin "puppet"`, cause)
			if err := r.Close(); err != nil {
				t.Error(err)
			}
			r.expectGone(t)
		})
	}
}

func TestSinkThatFailsOnTheLastStepIsNamedByClose(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{}, puppetSettings{Role: chain.Sink, Fault: "error"})
	r.step()
	expectError(t, r.Close(), `plugin "puppet"`, "no good")
}
