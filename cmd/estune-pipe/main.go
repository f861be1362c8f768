// Command estune-pipe is `estune pipe` alone, without gomlx. The Python package carries it and runs it as a child.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/estune/estune/cmd/internal/pipecmd"
)

func main() {
	// Ctrl-C and job schedulers signal every process of a job, and the parent may then want to save a checkpoint.
	// So the child ends only when its input does, which the parent's death brings about too.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)

	root := &cobra.Command{Use: "estune-pipe", SilenceUsage: true, SilenceErrors: true}
	root.AddCommand(pipecmd.New())
	if err := root.Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "estune:", err)
		_ = json.NewEncoder(os.Stdout).Encode(map[string]string{"error": err.Error()}) // For the parent to raise.
		os.Exit(1)
	}
}
