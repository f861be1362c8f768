//go:build unix

package run

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gomlx/gomlx/core/tensors"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote"
	"github.com/estune/estune/pkg/runlog"
)

const childVariable, pluginArgument, failingArgument = "ESTUNE_TEST_CHILD", "be-a-plugin", "be-a-failing-plugin"

// childJob is a run in a process of its own.
type childJob struct {
	Settings        Settings
	Out             string
	CheckpointEvery time.Duration
	// FileBytes, if set, is where every file's disk is full.
	FileBytes uint64
}

func TestMain(m *testing.M) {
	if os.Args[len(os.Args)-1] == pluginArgument {
		remote.Serve(func(struct{}) (*counter, error) { return new(counter), nil })
		return
	}
	if os.Args[len(os.Args)-1] == failingArgument {
		remote.Serve(func(struct{}) (*failing, error) { return new(failing), nil })
		return
	}
	var job childJob
	if json.Unmarshal([]byte(os.Getenv(childVariable)), &job) != nil {
		os.Exit(m.Run())
	}
	var err error
	if job.FileBytes > 0 {
		err = syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: job.FileBytes, Max: job.FileBytes})
	}
	if err == nil {
		_, err = Train(context.Background(), Options{
			Settings: job.Settings, Out: job.Out, Resume: true, CheckpointEvery: job.CheckpointEvery, Progress: os.Stdout,
		})
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func (job childJob) command(t *testing.T) *exec.Cmd {
	encoded, err := json.Marshal(job)
	check(t, err)
	self, err := os.Executable()
	check(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	cmd.Env = append(os.Environ(), childVariable+"="+string(encoded))
	return cmd
}

func TestKilledAtFiftyRandomMoments(t *testing.T) {
	if testing.Short() {
		t.Skip("starts over 50 processes")
	}
	s, unbroken := tinySettings(t), t.TempDir()
	s.Optimizer, s.Steps = adamw, 600
	summary := mustTrain(t, Options{Settings: s, Out: unbroken})
	eachStep(t, summary, func(*runlog.Step) {})

	// With a checkpoint this often, many kills fall inside one. A run that ends is compared, and another begins.
	job := childJob{Settings: s, Out: t.TempDir(), CheckpointEvery: 3 * time.Millisecond}
	longest, random := time.Duration(summary.Seconds*float64(time.Second))/3, rand.New(rand.NewPCG(1, 2))
	for kills := 0; kills < 50; {
		child := job.command(t)
		output, err := child.StdoutPipe()
		check(t, err)
		check(t, child.Start())
		said, _ := bufio.NewReader(output).ReadString('\n')
		timer := time.AfterFunc(time.Duration(random.Int64N(int64(longest))), func() { _ = child.Process.Kill() })
		err = child.Wait()
		timer.Stop()
		switch {
		case err == nil:
			wantSameEnd(t, job.Out, unbroken)
			job.Out = t.TempDir()
		case child.ProcessState.Exited() || strings.Contains(said, "damaged"):
			t.Fatalf("after %d kills: %v: %s", kills, err, said)
		default:
			kills++
		}
	}
	mustTrain(t, Options{Settings: s, Out: job.Out, Resume: true})
	wantSameEnd(t, job.Out, unbroken)
}

func TestAFullDiskDestroysNothing(t *testing.T) {
	for full, width := range map[string]int{LogFile: 8, checkpointFile: 512} {
		s, out, unbroken := tinySettings(t), t.TempDir(), t.TempDir()
		s.Width, s.Steps = width, 200
		mustTrain(t, Options{Settings: s, Out: unbroken})
		interruptAt(t, 5, Options{Settings: s, Out: out})

		output, err := childJob{Out: out, CheckpointEvery: time.Millisecond, FileBytes: 60_000}.command(t).CombinedOutput()
		if said := string(output); err == nil || !strings.Contains(said, full) || !strings.Contains(said, "go on with --resume") {
			t.Errorf("got %v: %s", err, said)
		}
		if partial, _ := filepath.Glob(filepath.Join(out, "*"+partialSuffix)); partial != nil {
			t.Errorf("%v is left", partial)
		}
		mustTrain(t, Options{Out: out, Resume: true})
		wantSameEnd(t, out, unbroken)
	}
}

// counter stops a run at its 25th update, which it knows only from its own state.
type counter struct{ chain.JSONState[int] }

func (*counter) Spec() chain.Spec {
	return chain.Spec{Name: "counter", Role: chain.Monitor, StateVersion: 1}
}

func (c *counter) Step(_ *chain.Input, out *chain.Output) error {
	c.State++
	out.Stop, out.Reason = c.State == 25, "that is enough"
	return nil
}

func TestAnExternalPluginIsResumedAndCanStopTheRun(t *testing.T) {
	self, err := os.Executable()
	check(t, err)
	s, out, unbroken := tinySettings(t), t.TempDir(), t.TempDir()
	s.Config = filepath.Join(t.TempDir(), "estune.yaml")
	check(t, os.WriteFile(s.Config, fmt.Appendf(nil, "external: {counter: {command: [%q, %s]}}", self, pluginArgument), 0o644))
	mustTrain(t, Options{Settings: s, Out: unbroken})
	interruptAt(t, 10, Options{Settings: s, Out: out})
	for range 2 {
		if summary := mustTrain(t, Options{Out: out, Resume: true}); summary.Updates != 25 || !strings.Contains(summary.String(), "that is enough") {
			t.Errorf("the run ends with\n%v", summary)
		}
	}
	wantSameEnd(t, out, unbroken)
}

type failing struct{}

func (*failing) Spec() chain.Spec { return chain.Spec{Name: "failing", Role: chain.StepScheduler} }

func (*failing) Step(in *chain.Input, out *chain.Output) error {
	if out.StepSize = chain.Known(1e-4); in.Step == 5 {
		return errors.New("out of ideas")
	}
	return nil
}

func TestADeadSchedulerIsInTheSummaryTheReportAndTheError(t *testing.T) {
	self, err := os.Executable()
	check(t, err)
	s, out := tinySettings(t), t.TempDir()
	s.Config = filepath.Join(t.TempDir(), "estune.yaml")
	check(t, os.WriteFile(s.Config, fmt.Appendf(nil, "without: stepsize\nexternal: {failing: {command: [%q, %s]}}", self, failingArgument), 0o644))
	// Resuming a run that has ended only writes its files again.
	for _, o := range []Options{{Settings: s, Out: out}, {Out: out, Resume: true}} {
		summary, err := Train(t.Context(), o)
		if !errors.Is(err, ErrSpoiled) || strings.Count(summary.String(), "out of ideas") != 1 {
			t.Fatalf("the run ends with %v, and\n%v", err, summary)
		}
		if !strings.Contains(readFile(t, out, SummaryFile), `"failures"`) || !strings.Contains(readFile(t, out, ReportFile), "but a plugin failed") {
			t.Error("the files do not tell of the failure")
		}
	}
}

func TestARunThatEndsFarAboveItsBestFails(t *testing.T) {
	s := tinySettings(t)
	s.Config, s.Rate, s.Optimizer, s.Steps = filepath.Join(t.TempDir(), "estune.yaml"), "0.1", sgd, 200
	check(t, os.WriteFile(s.Config, []byte("mode: monitor\n"), 0o644))
	summary, err := Train(t.Context(), Options{Settings: s, Out: t.TempDir(), Observe: func(_ context.Context, m Moment) error {
		for v := range m.Store.Scope("model").IterVariables() {
			if m.Step == 180 && v.Trainable {
				check(t, v.SetValue(tensors.FromShape(v.Shape())))
			}
		}
		return nil
	}})
	if !errors.Is(err, ErrSpoiled) || !strings.Contains(summary.String(), "ends far above its best") {
		t.Errorf("the run ends with %v, and\n%v", err, summary)
	}
}
