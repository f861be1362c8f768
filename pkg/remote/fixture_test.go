package remote

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/estune/estune/pkg/chain"
)

// TestMain doubles as the programs that the tests start.
func TestMain(m *testing.M) {
	program, isChild := strings.CutPrefix(os.Args[len(os.Args)-1], "child=")
	if !isChild {
		os.Exit(m.Run())
	}
	switch program {
	case "plugin":
		Serve(newPuppet)
	case "lingering":
		Serve(newPuppet)
		sleep()
	case "parent":
		// The grandchild holds the plugin's pipes open.
		grandchild := exec.Command(os.Args[0], "child=silent")
		grandchild.Stdout, grandchild.Stderr = os.Stdout, os.Stderr
		_ = grandchild.Start()
		fmt.Fprintln(os.Stderr, grandchild.Process.Pid)
		Serve(newPuppet)
	case "printing":
		fmt.Print(os.ExpandEnv(os.Getenv("PRINT")))
		Serve(newPuppet)
	case "crashing":
		fmt.Fprintln(os.Stderr, "no module named torch")
		os.Exit(3)
	case "silent":
		sleep()
	case "empty":
		serve(emptyServer{})
	case "limit":
		Serve(newBenchLimit)
	case "host":
		host()
	}
}

func sleep() { time.Sleep(time.Minute) }

// host starts the plugin of the environment, says where that is, and waits to be killed.
func host() {
	process := must(Launch(Command{Args: strings.Split(os.Getenv("PLUGIN"), "\n")}))
	plugin := must(process.Configure([]byte(os.Getenv("SETTINGS"))))
	go func() { _ = plugin.Step(&chain.Input{}, &chain.Output{}) }()
	fmt.Println(process.child.ID(), process.child.socketDir)
	sleep()
}

type puppetSettings struct {
	Role chain.Role `json:"role"`
	// Fault is what goes wrong at the step At.
	Fault     string `json:"fault" doc:"What goes wrong."`
	At        int64  `json:"at"`
	StateSize int    `json:"state_size"`
	// Gate is a file that the first step waits for.
	Gate      string `json:"gate"`
	GradsFrom int64  `json:"grads_from"`
}

type puppetState struct {
	Steps, LastStep int64
	Events          []string
	Version         int
	Ballast         []byte
}

// puppet is a plugin that misbehaves to order.
type puppet struct {
	puppetSettings
	state puppetState
}

var (
	stepCount  = chain.NewNumber("step_count")
	gradDigest = chain.NewLabel("grad_digest")
)

func newPuppet(s puppetSettings) (*puppet, error) {
	if s.At < 0 {
		return nil, errors.New("at cannot be negative")
	}
	p := &puppet{puppetSettings: s}
	for i := range s.StateSize {
		p.state.Ballast = append(p.state.Ballast, byte(i%251))
	}
	return p, nil
}

func (p *puppet) Spec() chain.Spec {
	spec := chain.Spec{Name: "puppet", Role: p.Role, StateVersion: 3}
	if p.Role != chain.Sink {
		spec.Provides = []chain.Signal{stepCount, gradDigest}
	}
	return spec
}

func digest(rows [][]float64) string {
	if rows == nil {
		return "none"
	}
	hash := sha256.New()
	for _, row := range rows {
		_ = binary.Write(hash, binary.BigEndian, row)
		_, _ = io.WriteString(hash, "|")
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}

func (p *puppet) Step(in *chain.Input, out *chain.Output) error {
	for p.Gate != "" && p.state.Steps == 0 {
		if _, err := os.Stat(p.Gate); err == nil {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	p.state.Steps, p.state.LastStep = p.state.Steps+1, in.Step
	for _, e := range in.Events {
		p.state.Events = append(p.state.Events, e.Name+": "+e.Message)
	}
	if p.Role != chain.Sink {
		out.Set(stepCount, float64(p.state.Steps))
		out.SetLabel(gradDigest, digest(in.Observation.SampleGrads))
	}
	if p.Role == chain.Limit {
		out.StepSize = chain.Known(1 / float64(p.state.Steps+1))
	}
	if p.GradsFrom > 0 && in.Step+1 >= p.GradsFrom {
		out.Measure = chain.MeasureSampleGrads
	}
	if in.Step != p.At {
		return nil
	}
	switch p.Fault {
	case "hang":
		sleep()
	case "exit":
		os.Exit(7)
	case "crash":
		go func() { panic("out of luck") }()
		sleep()
	case "panic":
		panic("out of luck")
	case "error":
		return errors.New("no good \xff")
	case "nonsense":
		out.StepSize = chain.Known(-1)
	case "print":
		fmt.Println("hello")
		fmt.Println(strings.Repeat("x", 200_000))
		fmt.Fprint(os.Stderr, "goodbye")
	}
	return nil
}

func (p *puppet) Save() ([]byte, error) {
	switch p.Fault {
	case "exit on save":
		os.Exit(7)
	case "refuse save":
		return nil, errors.New("cannot save")
	}
	return json.Marshal(p.state)
}

func (p *puppet) Restore(version int, data []byte) error {
	err := json.Unmarshal(data, &p.state)
	p.state.Version = version
	return err
}

func (p *puppet) Close() error {
	switch p.Fault {
	case "hang on close":
		sleep()
	case "refuse close":
		return errors.New("disk full")
	}
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func program(name string) []string { return []string{must(os.Executable()), "child=" + name} }

// transcript collects what a plugin prints.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *transcript) Write(data []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(data)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// rig is a chain with one remote plugin.
type rig struct {
	*chain.Chain
	process *Process
	plugin  Plugin
	output  *transcript
}

// shortTimeout is waited out by the tests of deadlines, and is long enough for a step on a busy machine.
const shortTimeout = time.Second

func timeoutFor(fault string) time.Duration {
	if strings.HasPrefix(fault, "hang") {
		return shortTimeout
	}
	return defaultTimeout
}

func newRig(t *testing.T, c Command, settings any) *rig {
	t.Helper()
	r := &rig{output: &transcript{}}
	if c.Output = r.output; c.Args == nil {
		c.Args = program("plugin")
	}
	var err error
	if r.process, err = Launch(c); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.process.Stop)
	r.plugin = must(r.process.Configure(must(json.Marshal(settings))))
	r.Chain = must(chain.New(r.plugin))
	return r
}

func (r *rig) step(grads ...[]float64) chain.Decision {
	return must(r.Step(&chain.Observation{Loss: 1, BatchSize: 4, GradNormSq: 1, OwnStepSize: chain.Known(10), SampleGrads: grads}))
}

func (r *rig) state() (state puppetState) {
	if err := json.Unmarshal(must(r.plugin.Save()), &state); err != nil {
		panic(err)
	}
	return state
}

func (r *rig) expectGone(t *testing.T) {
	t.Helper()
	if !r.process.child.hasExited() {
		t.Error("the process has not been reaped")
	}
	if _, err := os.Stat(r.process.child.socketDir); err == nil {
		t.Error("the socket's folder is still there")
	}
}

func expectError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got the error %v; want one with %q", err, part)
		}
	}
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
