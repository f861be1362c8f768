//go:build unix

package remote

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	goplugin "github.com/hashicorp/go-plugin"

	"github.com/estune/estune/pkg/chain"
)

// isRunning is false for a zombie too: an orphan waits for an init process, which a container may lack.
func isRunning(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return syscall.Kill(pid, 0) == nil && (err != nil || !strings.Contains(string(stat), ") Z "))
}

func pythonPuppet(t *testing.T) []string {
	python := os.Getenv("ESTUNE_TEST_PYTHON")
	if python == "" {
		t.Skip("ESTUNE_TEST_PYTHON is not set")
	}
	return []string{python, must(filepath.Abs("testdata/puppet.py"))}
}

func inEachLanguage(t *testing.T, test func(t *testing.T, args []string)) {
	t.Parallel()
	t.Run("Go", func(t *testing.T) { t.Parallel(); test(t, program("plugin")) })
	t.Run("Python", func(t *testing.T) { t.Parallel(); test(t, pythonPuppet(t)) })
}

func TestPluginExitsWhenTheHostIsKilled(t *testing.T) {
	inEachLanguage(t, func(t *testing.T, args []string) {
		for _, fault := range []string{"", "hang"} {
			host := exec.Command(program("host")[0], program("host")[1])
			settings := must(json.Marshal(puppetSettings{Role: chain.Monitor, Fault: fault}))
			host.Env = append(os.Environ(), "PLUGIN="+strings.Join(args, "\n"), "SETTINGS="+string(settings))
			output := must(host.StdoutPipe())
			if err := host.Start(); err != nil {
				t.Fatal(err)
			}
			var (
				pid int
				dir string
			)
			_, err := fmt.Fscan(output, &pid, &dir)
			sockets, _ := os.ReadDir(dir)
			wasRunning := err == nil && isRunning(pid)
			time.Sleep(100 * time.Millisecond) // The step reaches the plugin.
			_, _ = host.Process.Kill(), host.Wait()
			if !wasRunning || len(sockets) != 1 {
				t.Fatalf("the plugin did not start: %v, %v", err, sockets)
			}
			eventually(t, "the plugin exits", func() bool { return !isRunning(pid) })
			if _, err := os.Stat(dir); err == nil {
				t.Error("the socket's folder is still there")
			}
		}
	})
}

func TestPluginOutlivesTheSignalsThatMakeTheHostSave(t *testing.T) {
	inEachLanguage(t, func(t *testing.T, args []string) {
		r := newRig(t, Command{Args: args}, puppetSettings{Role: chain.Monitor})
		r.step()
		for _, signal := range []os.Signal{syscall.SIGINT, syscall.SIGTERM} {
			if err := r.process.child.cmd.Process.Signal(signal); err != nil {
				t.Fatal(err)
			}
		}
		time.Sleep(100 * time.Millisecond)
		if steps := r.state().Steps; steps != 1 {
			t.Errorf("its state has %d steps", steps)
		}
	})
}

func TestFrozenPluginIsKilled(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{}, puppetSettings{Role: chain.Monitor})
	if err := r.process.child.cmd.Process.Signal(syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	r.process.Stop()
	r.expectGone(t)
}

func TestPluginsChildrenEndWithIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{Name: "parent", Args: program("parent")}, puppetSettings{Role: chain.Monitor})
	if err := r.Close(); err != nil {
		t.Error(err)
	}
	r.expectGone(t)
	var pid int
	if _, err := fmt.Sscanf(r.output.String(), "[parent] %d", &pid); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the grandchild is gone", func() bool { return !isRunning(pid) })
}

func TestSocketIsPrivateEvenUnderALongTemporaryFolder(t *testing.T) {
	long := filepath.Join(t.TempDir(), strings.Repeat("long", 30))
	if err := os.Mkdir(long, 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("TMPDIR", long)
	dir := newRig(t, Command{}, puppetSettings{Role: chain.Monitor}).process.child.socketDir
	entries := must(os.ReadDir(dir))
	if mode := must(os.Stat(dir)).Mode().Perm(); mode != 0o700 || len(entries) != 1 || entries[0].Type() != fs.ModeSocket {
		t.Errorf("the folder has the mode %v and holds %v", mode, entries)
	}
}

func TestPythonPluginStartsAnswersAndStopsCleanly(t *testing.T) {
	t.Parallel()
	settings := puppetSettings{Role: chain.Limit, Fault: "print", GradsFrom: 1, StateSize: 5 << 20}
	r := newRig(t, Command{Name: "py", Args: pythonPuppet(t)}, settings)
	connection := must(r.process.client.Client()).(*goplugin.GRPCClient)
	if err := connection.Ping(); err != nil {
		t.Error("health:", err)
	}
	r.step()
	grads := awkwardGrads()
	if d := r.step(grads...); d.StepSize != 1./3 || r.Last().Signals.Label(gradDigest) != digest(grads) {
		t.Errorf("%+v, %v", d, r.Err())
	}
	settings.StateSize, settings.Fault, settings.At = 0, "error", 3
	resumed := newRig(t, Command{Name: "py", Args: pythonPuppet(t)}, settings)
	if err := resumed.Restore(must(r.Save())); err != nil {
		t.Fatal(err)
	}
	if s := resumed.state(); s.Steps != 2 || s.Version != 3 || len(s.Ballast) != 5<<20 {
		t.Errorf("after Restore: %d steps, version %d, %d bytes", s.Steps, s.Version, len(s.Ballast))
	}
	if first, second := resumed.step(), resumed.step(); first.StepSize != 0.25 || second.StepSize != 0.25 {
		t.Errorf("%+v, then %+v", first, second)
	}
	expectError(t, resumed.Err(), "RuntimeError: no good")

	if err := r.Close(); err != nil {
		t.Error(err)
	}
	r.expectGone(t)
	if state := r.process.child.cmd.ProcessState; !state.Success() || r.output.String() != "[py] hello\n[py] closed\n" {
		t.Errorf("it ended with %v and printed %q", state, r.output)
	}
}
