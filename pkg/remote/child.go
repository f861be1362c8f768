package remote

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// child is a plugin's process, as a go-plugin runner. go-plugin's own runner hands the plugin the host's standard
// input, kills only the first process, and waits without limit for pipes that a grandchild may hold.
type child struct {
	cmd       *exec.Cmd
	socketDir string
	console   *console
	// exited is closed once the process has been reaped.
	exited chan struct{}
	// firstLine and isMute, which says that the process ended without one, are valid once spoke is closed.
	firstLine string
	isMute    bool
	spoke     chan struct{}
}

func newChild(c *Command, console *console) *child {
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Dir, cmd.WaitDelay = c.Dir, time.Second/4
	isolate(cmd)
	return &child{cmd: cmd, console: console, exited: make(chan struct{}), spoke: make(chan struct{})}
}

func (c *child) Start(context.Context) error {
	hasSpoken := false
	speak := func(line string) {
		if hasSpoken {
			c.console.print(line)
			return
		}
		c.firstLine, hasSpoken = line, true
		close(c.spoke)
	}
	stdout, stderr := &lineWriter{handle: speak}, &lineWriter{handle: c.console.print}
	c.cmd.Stdout, c.cmd.Stderr = stdout, stderr
	// The plugin exits when this pipe closes, which the operating system sees to however the host dies.
	if _, err := c.cmd.StdinPipe(); err != nil {
		return err
	}
	if err := c.cmd.Start(); err != nil {
		return err
	}
	go func() {
		_ = c.cmd.Wait()
		killGroup(c.cmd.Process)
		stdout.flush()
		stderr.flush()
		if !hasSpoken {
			c.isMute = true
			close(c.spoke)
		}
		close(c.exited)
	}()
	return nil
}

func (c *child) hasExited() bool { return isClosed(c.exited) }

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func (c *child) kill() {
	if c.cmd.Process != nil && !c.hasExited() {
		killGroup(c.cmd.Process)
	}
}

// death says how the process ended, if it does so within a moment.
func (c *child) death() error {
	select {
	case <-c.exited:
		return fmt.Errorf("its process ended (%s)%s", c.cmd.ProcessState, c.console.lastWords())
	case <-time.After(time.Second / 2):
		return nil
	}
}

var handshakeLine = regexp.MustCompile(`^\d+\|(\d+)\|[a-z]+\|`)

// explain puts a failure to start in the user's terms.
func (c *child) explain(err error) error {
	if !isClosed(c.spoke) {
		return err
	}
	switch match := handshakeLine.FindStringSubmatch(c.firstLine); {
	case c.isMute:
		return fmt.Errorf("before its handshake, %w", c.death())
	case match == nil:
		return fmt.Errorf("it printed %.200q before its handshake, which must be the first line of standard output; print to standard error",
			c.firstLine)
	case match[1] != strconv.Itoa(protocolVersion):
		return fmt.Errorf("it speaks version %s of the plugin protocol, and this release speaks version %d", match[1], protocolVersion)
	}
	return err
}

// Stdout gives go-plugin the handshake alone: it stops reading at a long line, which would block the plugin.
func (c *child) Stdout() io.ReadCloser {
	r, w := io.Pipe()
	go func() {
		<-c.spoke
		_, _ = io.WriteString(w, c.firstLine+"\n")
		_ = w.Close()
	}()
	return r
}

// PluginToHost refuses an address that other users of the machine could reach. On Windows go-plugin has only TCP,
// where each side checks the other's certificate.
func (c *child) PluginToHost(network, address string) (string, string, error) {
	private := network == "unix" && filepath.Dir(address) == filepath.Clean(c.socketDir)
	if runtime.GOOS == "windows" {
		private = strings.HasPrefix(address, "127.0.0.1:")
	}
	if !private {
		return "", "", fmt.Errorf("it listens on %s %s; it must use a Unix socket in the folder PLUGIN_UNIX_SOCKET_DIR", network, address)
	}
	return network, address, nil
}

func (*child) HostToPlugin(network, address string) (string, string, error) {
	return network, address, nil
}
func (*child) Stderr() io.ReadCloser           { return io.NopCloser(strings.NewReader("")) }
func (*child) Diagnose(context.Context) string { return "" }
func (c *child) Name() string                  { return c.cmd.Path }

func (c *child) ID() string {
	if c.cmd.Process == nil {
		return ""
	}
	return strconv.Itoa(c.cmd.Process.Pid)
}

func (c *child) Wait(context.Context) error {
	<-c.exited
	return nil
}

func (c *child) Kill(context.Context) error {
	c.kill()
	return nil
}

// socketParent is where the private folder goes. A socket's whole path has room for about 100 bytes.
func socketParent() string {
	dir := os.TempDir()
	if runtime.GOOS != "windows" && (len(dir) > 60 || !filepath.IsAbs(dir) || strings.Contains(dir, "|")) {
		return "/tmp"
	}
	return dir
}
