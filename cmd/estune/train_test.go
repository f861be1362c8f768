//go:build unix

package main

import (
	"bufio"
	"io"
	"os/exec"
	"regexp"
	"syscall"
	"testing"
)

func TestSignalsSaveTheRun(t *testing.T) {
	out, savedStep := t.TempDir(), "0"
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		// testscript.Main has put this program on the PATH.
		cmd := exec.CommandContext(t.Context(), "estune", "train", "--model", "linear", "--steps", "10000000", "--resume", "--out", out)
		stderr, err := cmd.StderrPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		var said string
		progress := bufio.NewReader(stderr)
		for training := regexp.MustCompile(`\d%`); err == nil && !training.MatchString(said); {
			var line string
			line, err = progress.ReadString('\n')
			said += line
		}
		_ = cmd.Process.Signal(signal)
		rest, _ := io.ReadAll(progress)
		said += string(rest)
		_ = cmd.Wait()
		saved := regexp.MustCompile(`(?s)(?:Training|from step ` + savedStep + ` ).*interrupted\nthe checkpoint of step ([1-9]\d*) is safe`).FindStringSubmatch(said)
		if cmd.ProcessState.ExitCode() != 1 || saved == nil || saved[1] == savedStep {
			t.Fatalf("%v gave %v:\n%s", signal, cmd.ProcessState, said)
		}
		savedStep = saved[1]
	}
}
