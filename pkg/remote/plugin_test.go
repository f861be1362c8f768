package remote

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/settings"
)

func TestFailedLimitLeavesItsLastValue(t *testing.T) {
	for fault, cause := range map[string]string{
		"hang": "did not answer within 1s", "exit": "exit status 7", "crash": "panic: out of luck",
		"panic": "it panicked: out of luck", "error": "no good", "nonsense": "step size -1",
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, Command{Name: "brake", Timeout: timeoutFor(fault)}, puppetSettings{Role: chain.Limit, Fault: fault, At: 3})
			for step, want := range []float64{1. / 2, 1. / 3, 1. / 4, 1. / 4, 1. / 4} {
				if d := r.step(); d.StepSize != want || d.StepRule != "brake" {
					t.Fatalf("step %d: %+v; want the step size %g", step, d, want)
				}
			}
			expectError(t, r.Err(), `plugin "brake" failed at step 3`, cause)
			if fault == "hang" || fault == "exit" {
				eventually(t, "the child is reaped, before any Close", r.process.child.hasExited)
			}
			if _, err := r.Save(); err != nil {
				t.Error(err)
			}
			if err := r.Close(); err != nil {
				t.Error(err)
			}
			r.expectGone(t)
		})
	}
}

func TestFailuresToStartNameThePluginAndTheCause(t *testing.T) {
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	certificate := base64.RawStdEncoding.EncodeToString(must(x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, key.Public(), key)))
	for _, c := range []struct{ name, program, print, cause string }{
		{"prints first", "printing", "loading model\n", `printed "loading model" before its handshake`},
		{"prints a table", "printing", "a|b|c|d|e\n", `printed "a|b|c|d|e" before its handshake`},
		{"prints without a newline", "printing", "wait...", `printed "wait...1|1|`},
		{"prints an empty line", "printing", "\n", `printed "" before its handshake`},
		{"later protocol", "printing", "1|2|unix|x|grpc\n", "speaks version 2 of the plugin protocol"},
		{"public socket", "printing", "1|1|unix|" + filepath.Join(t.TempDir(), "socket") + "|grpc\n", "must use a Unix socket in"},
		{"has a certificate", "printing", "1|1|unix|$PLUGIN_UNIX_SOCKET_DIR/socket|grpc|" + certificate + "\n", "a certificate that was not asked for"},
		{"crashes", "crashing", "", `(exit status 3); it printed "no module named torch"`},
		{"is no plugin", "silent", "", "no handshake within"},
		{"does not exist", "", "", "no-such-program"},
	} {
		t.Run(c.name, func(t *testing.T) {
			sockets := must(os.MkdirTemp("", "s")) //nolint:usetesting // The test's own folder is too long for a socket.
			defer os.RemoveAll(sockets)
			t.Setenv("TMPDIR", sockets)
			t.Setenv("PRINT", c.print)
			command := Command{Name: "mine", Args: program(c.program), Output: &transcript{}}
			switch c.program {
			case "":
				command.Args = []string{"./no-such-program"}
			case "silent":
				command.Timeout = 50 * time.Millisecond
			}
			_, err := Start(command, nil)
			expectError(t, err, `plugin "mine" did not start`, c.cause)
			if left := must(os.ReadDir(sockets)); len(left) > 0 {
				t.Errorf("left behind: %v", left)
			}
		})
	}
}

func TestOnlyAPrivateSocketIsAccepted(t *testing.T) {
	if _, _, err := (&child{socketDir: t.TempDir()}).PluginToHost("tcp", "0.0.0.0:0"); err == nil {
		t.Error("a public address was accepted")
	}
}

func TestSettingsReachThePlugin(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{}, puppetSettings{Role: chain.Monitor})
	if want := (settings.Setting{Name: "fault", Kind: settings.Text, Doc: "What goes wrong."}); !slices.Contains(r.process.Settings(), want) {
		t.Errorf("its settings are %v", r.process.Settings())
	}
	if spec := r.plugin.Spec(); spec.Name != "puppet" || spec.Role != chain.Monitor {
		t.Errorf("its spec is %+v", spec)
	}
	for given, cause := range map[string]string{`{"at": -1}`: "at cannot be negative", `{"colour": 1}`: `unknown field "colour"`} {
		_, err := Start(Command{Name: "mine", Args: program("plugin")}, []byte(given))
		expectError(t, err, `plugin "mine"`, cause)
	}
}

func TestLargeStateIsSavedAndRestored(t *testing.T) {
	t.Parallel()
	const size = maxMessageSize * 4 / 5 // As base64 it is larger than any one message may be.
	first := newRig(t, Command{}, puppetSettings{Role: chain.Monitor, StateSize: size})
	first.step()
	first.step()
	second := newRig(t, Command{}, puppetSettings{Role: chain.Monitor})
	if err := second.Restore(must(first.Save())); err != nil {
		t.Fatal(err)
	}
	second.step()
	state := second.state()
	if state.Steps != 3 || state.Version != 3 || len(state.Ballast) != size || !bytes.Equal(state.Ballast, first.state().Ballast) {
		t.Errorf("after Restore: %d steps, version %d, %d bytes", state.Steps, state.Version, len(state.Ballast))
	}
}

func TestRefusedStateLeavesThePluginRunning(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{}, puppetSettings{Role: chain.Limit, Fault: "refuse save"})
	expectError(t, r.plugin.Restore(1, []byte("junk")), "invalid character")
	_, err := r.Save()
	expectError(t, err, "cannot save")
	if d := r.step(); d.StepSize != 0.5 || r.Err() != nil {
		t.Errorf("%+v, %v", d, r.Err())
	}
}

func TestDeathDoesNotCostTheCheckpoint(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{}, puppetSettings{Role: chain.Limit, Fault: "exit on save"})
	r.step()
	if _, err := r.Save(); err != nil || !strings.Contains(r.output.String(), "the checkpoint lacks") {
		t.Errorf("Save: %v; printed %q", err, r.output)
	}
	if d := r.step(); d.StepSize != 0.5 {
		t.Errorf("%+v", d)
	}
	expectError(t, r.Err(), "exit status 7")
}

// awkwardGrads has rows that end before, on and after a chunk's end, and is larger than any one message may be.
func awkwardGrads() [][]float64 {
	var rows [][]float64
	for i, n := range []int{3, 0, chunkSize/8 - 3, maxMessageSize/8 + 1, chunkSize/8 - 1} {
		rows = append(rows, make([]float64, n))
		for j := range n {
			rows[i][j] = math.Sqrt(float64(j)) - float64(i)
		}
	}
	return rows
}

func TestGradientsTravelOnlyWhenAskedFor(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{}, puppetSettings{Role: chain.Monitor, GradsFrom: 1})
	large, small := awkwardGrads(), [][]float64{{1, 2}, {3, math.Inf(1)}}
	for step, c := range []struct{ given, want [][]float64 }{{small, nil}, {large, large}, {small, small}, {nil, nil}} {
		r.step(c.given...)
		if got := r.Last().Signals.Label(gradDigest); got != digest(c.want) {
			t.Errorf("step %d: the plugin saw other gradients (%s, %v)", step, got, r.Err())
		}
	}
	resumed := newRig(t, Command{}, puppetSettings{Role: chain.Monitor, GradsFrom: 1})
	if err := resumed.Restore(must(r.Save())); err != nil {
		t.Fatal(err)
	}
	if resumed.step(small...); resumed.Last().Signals.Label(gradDigest) != digest(small) {
		t.Error("the request for gradients was lost in the checkpoint")
	}
}

func TestClose(t *testing.T) {
	for _, c := range []struct {
		program, fault, cause string
		isClean               bool
	}{
		{program: "plugin", isClean: true},
		{program: "plugin", fault: "refuse close", cause: "disk full", isClean: true},
		{program: "plugin", fault: "hang on close", cause: "did not answer"},
		{program: "lingering"},
	} {
		t.Run(c.program+" "+c.fault, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, Command{Args: program(c.program), Timeout: timeoutFor(c.fault)}, puppetSettings{Role: chain.Monitor, Fault: c.fault})
			if err := r.Close(); c.cause != "" {
				expectError(t, err, c.cause)
			} else if err != nil {
				t.Error(err)
			}
			r.expectGone(t)
			if state := r.process.child.cmd.ProcessState; state.Success() != c.isClean {
				t.Errorf("it ended with %v", state)
			}
			if err := r.Close(); err != nil || r.output.String() != "" {
				t.Errorf("a second Close gave %v; the plugin printed %q", err, r.output)
			}
		})
	}
}

func TestPrintingIsPassedOnUnderThePluginsName(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{Name: "loud"}, puppetSettings{Role: chain.Monitor, Fault: "print"})
	r.step()
	r.step()
	if err := r.Close(); err != nil || r.Err() != nil {
		t.Fatal(err, r.Err())
	}
	printed := r.output.String()
	if !strings.Contains(printed, "[loud] hello\n") || !strings.Contains(printed, "[loud] goodbye\n") || strings.Count(printed, "x") != 200_000 {
		t.Errorf("it printed %.100q", printed)
	}
}

func TestIdlePluginIsNotOverdue(t *testing.T) {
	t.Parallel()
	r := newRig(t, Command{Timeout: shortTimeout}, puppetSettings{Role: chain.Monitor})
	r.step()
	time.Sleep(2 * shortTimeout)
	if r.step(); r.Err() != nil {
		t.Error(r.Err())
	}
}
