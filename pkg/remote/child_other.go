//go:build !unix

package remote

import (
	"os"
	"os/exec"
)

func isolate(*exec.Cmd) {}

func killGroup(p *os.Process) { _ = p.Kill() }
