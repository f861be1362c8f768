//go:build unix

package remote

import (
	"os"
	"os/exec"
	"syscall"
)

// isolate gives the plugin its own session: Ctrl-C reaches only the host, and a kill reaches the plugin's children.
func isolate(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} }

func killGroup(p *os.Process) { _ = syscall.Kill(-p.Pid, syscall.SIGKILL) }
