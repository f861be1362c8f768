package pipecmd

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const step = `{"loss": 0.71, "batch_size": 2, "grad_norm_sq": 0.05}` + "\n"

func runWithLog(path, input string) (stdout, stderr string, err error) {
	var out, messages bytes.Buffer
	cmd := New()
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetArgs([]string{"--log", path})
	cmd.SetIn(strings.NewReader(input))
	cmd.SetOut(&out)
	cmd.SetErr(&messages)
	err = cmd.Execute()
	return out.String(), messages.String(), err
}

func TestLogGoesOnAfterHalfALine(t *testing.T) {
	path, half := filepath.Join(t.TempDir(), "run.jsonl"), `{"event":"st`
	if err := os.WriteFile(path, []byte(half), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, _, err := runWithLog(path, step); err != nil {
		t.Fatal(err)
	}
	if log, _ := os.ReadFile(path); !strings.HasPrefix(string(log), half+"\n{") {
		t.Errorf("the log is %s", log)
	}
}

func TestFullDiskDoesNotStopTheRun(t *testing.T) {
	if _, err := os.Stat("/dev/full"); err != nil {
		t.Skip("no /dev/full")
	}
	stdout, stderr, err := runWithLog("/dev/full", strings.Repeat(step, 3))
	if strings.Count(stdout, `"step_size"`) != 3 || strings.Count(stderr, "the log is incomplete") != 1 || err == nil {
		t.Errorf("replies %s, messages %q, error %v", stdout, stderr, err)
	}
}

func TestEvaluationsAreLoggedAtTheirStep(t *testing.T) {
	path := filepath.Join(t.TempDir(), "run.jsonl")
	eval := func(fields string) string { return `{"command": "eval"` + fields + "}\n" }
	bad := eval(``) + eval(`, "test_loss": NaN`) + eval(`, "test_accuracy": 85`)
	stdout, _, err := runWithLog(path, step+step+eval(`, "test_loss": 0, "test_accuracy": 0.75`)+bad)
	if err != nil || strings.Count(stdout, `"error"`) != 3 {
		t.Errorf("replies %s, error %v", stdout, err)
	}
	log, _ := os.ReadFile(path)
	if want := `"eval","step":2,"samples":4,"test_loss":0,"test_accuracy":0.75`; !bytes.Contains(log, []byte(want)) || bytes.Count(log, []byte(`"eval"`)) != 1 {
		t.Errorf("the log is %s", log)
	}
}
