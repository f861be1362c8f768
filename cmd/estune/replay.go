package main

import (
	"encoding/json"
	"errors"

	"github.com/spf13/cobra"

	"github.com/estune/estune/cmd/internal/replay"
)

func init() { commands = append(commands, newReplayCommand) }

func newReplayCommand() *cobra.Command {
	var (
		options       replay.Options
		out           string
		asJSON, check bool
	)
	cmd := &cobra.Command{
		Use:   "replay LOG",
		Short: "Run a recorded log through the same or another chain, and say where the decisions differ",
		Long: "Run a recorded log through the same or another chain, and say where the decisions differ.\n" +
			"LOG is a run.jsonl or a run's folder. The observations stay those of the recorded run.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			summary, err := replay.RunFile(args[0], out, options)
			if err != nil {
				return err
			}
			if asJSON {
				err = json.NewEncoder(cmd.OutOrStdout()).Encode(summary)
			} else {
				err = summary.Print(cmd.OutOrStdout())
			}
			if err == nil && check && (summary.Differing > 0 || summary.Failures != nil) {
				return errors.New("the replay does not reproduce the log")
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Config, "config", "", "a configuration `file`, whose keys replace those of the recorded chain")
	flags.StringVar((*string)(&options.Mode), "mode", "", "auto, guard or monitor (default: as recorded)")
	flags.StringVarP(&out, "out", "o", "", "write the replay's own log to this new `file`")
	flags.BoolVar(&asJSON, "json", false, "print one JSON object")
	flags.BoolVar(&check, "check", false, "fail if a decision differs or a plugin fails")
	return cmd
}
