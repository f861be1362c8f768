package tensorboard

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/signals"
)

func input(step int64, loss float64) *chain.Input {
	in := &chain.Input{
		Step: step - 1, Observation: chain.Observation{Loss: loss, BatchSize: 32, GradNormSq: 9},
		Decision: chain.Decision{StepSize: 0.25, WantedStepSize: 0.5},
	}
	if step > 1 {
		in.Signals.Put(chain.Reading{Signal: signals.L, Number: chain.Known(float64(step))})
		in.Signals.Put(chain.Reading{Signal: signals.Regime, Label: "geometry"})
	}
	return in
}

func writeRun(t *testing.T, s Settings, inputs ...*chain.Input) {
	t.Helper()
	p, err := New(s)
	for _, in := range inputs {
		if err == nil {
			err = p.Step(in, nil)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	if err := p.Close(); err != nil {
		t.Fatal(err)
	}
}

func TestTensorBoardReadsAResumedRun(t *testing.T) {
	python := os.Getenv("ESTUNE_TEST_PYTHON")
	if python == "" {
		t.Skip("set ESTUNE_TEST_PYTHON to a Python that has tensorboard")
	}
	dir := filepath.Join(t.TempDir(), "runs", "a")
	skipped := input(2, 0)
	skipped.Decision.Skip = true
	skipped.Events = []chain.Event{{Name: "skip", Message: "*not* <b>bold</b>"}, {Name: "other", Message: "η"}}
	writeRun(t, Settings{Dir: dir}, input(1, 4), skipped, input(2, 3), input(3, 99), input(4, 99))
	writeRun(t, Settings{Dir: dir, Every: 2}, input(3, 2), input(4, 98), input(5, -1e-3))

	cmd := exec.Command(python, "testdata/read_events.py", dir)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	var got map[string][]string
	if err != nil || json.Unmarshal(out, &got) != nil {
		t.Fatalf("%v: %s%s", err, out, &stderr)
	}
	each := func(x string) []string { return []string{"1=" + x, "2=" + x, "3=" + x, "5=" + x} }
	want := map[string][]string{
		"train/loss": {"1=4", "2=3", "3=2", "5=-0.001"}, "train/grad_norm": each("3"), "train/batch_size": each("32"),
		"train/step_size": each("0.25"), "train/wanted_step_size": each("0.5"), "signals/L": {"2=2", "3=3", "5=5"},
		"signals/regime": {"2=<pre><code>geometry\n</code></pre>", "3=<pre><code>geometry\n</code></pre>"},
		"events":         {"2=<pre><code>skip: *not* &lt;b&gt;bold&lt;/b&gt;\nother: η\n</code></pre>"},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("TensorBoard read\n%q\nwant\n%q", got, want)
	}
}

func TestAStalledDiskStallsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk, file := io.Pipe()
		p, _ := New(Settings{})
		p.open = func() (io.WriteCloser, error) { return file, nil }
		start, in := time.Now(), input(2, 1)
		for ; in.Step < maxQueued/2; in.Step++ {
			if err := p.Step(in, nil); err != nil {
				t.Fatal(err)
			}
		}
		if synctest.Wait(); time.Since(start) > 0 || len(p.queue) > maxQueued+10 {
			t.Errorf("the steps waited %v, and %d values are queued", time.Since(start), len(p.queue))
		}
		if err := p.Close(); err == nil || time.Since(start) != closeDeadline {
			t.Errorf("Close returned %v after %v", err, time.Since(start))
		}
		if written, _ := io.ReadAll(disk); !bytes.Contains(written, []byte("steps are left out")) {
			t.Error("the file does not say that steps are missing")
		}
	})
}

func TestAFailureToWriteIsReported(t *testing.T) {
	blocker := filepath.Join(t.TempDir(), "blocker")
	if err := os.WriteFile(blocker, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	p, _ := New(Settings{Dir: blocker})
	_ = p.Step(input(1, 1), nil)
	<-p.done
	for _, err := range []error{p.Step(input(2, 1), nil), p.Close()} {
		if err == nil || !strings.Contains(err.Error(), "blocker") {
			t.Errorf("error %v", err)
		}
	}
}

func BenchmarkStep(b *testing.B) {
	p, _ := New(Settings{Dir: b.TempDir()})
	defer p.Close()
	b.ReportAllocs()
	for in := input(2, 1); b.Loop(); in.Step++ {
		_ = p.Step(in, nil)
	}
}
