package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/estune/estune/cmd/internal/study"
)

func init() { commands = append(commands, newStudyCommand) }

func newStudyCommand() *cobra.Command {
	var o study.Options
	cmd := &cobra.Command{
		Use:   "study",
		Short: "Train under the four samplers, and test the paper's claims about gradient noise",
		Example: `  estune study
  estune study --model resnet18 --data cifar-100 --epochs 40`,
		Args: cobra.NoArgs,
	}
	settle := settingsFlags(cmd, &o.Settings)
	flags, defaults := cmd.Flags(), study.DefaultDesign
	flags.Lookup("optimizer").Usage = "sgd, momentum or adamw (default sgd)"
	flags.Lookup("lr").Usage = "auto, or a rate of your own (default: 0.1 for sgd, else auto)"
	flags.Lookup("steps").Usage = "each run's length, in batches (default 600)"
	flags.IntVar(&o.Measurements, "measurements", 0, fmt.Sprintf("how often a run is measured on all its data (default %d)", defaults.Measurements))
	flags.IntVar(&o.Draws, "draws", 0, fmt.Sprintf("the batches behind each second moment (default %d)", defaults.Draws))
	flags.IntVar(&o.Seeds, "seeds", 0, fmt.Sprintf("the runs under each sampler (default %d)", defaults.Seeds))
	flags.StringVar(&o.Out, "out", "", "the study's `folder` (default: a new one in "+study.DefaultParent+"/)")
	flags.BoolVar(&o.Resume, "resume", false, "go on with the study in --out, or with the latest in "+study.DefaultParent+"/")
	cmd.RunE = trainingAction(settle, &o.Progress, func(ctx context.Context) (*study.Verdict, error) { return study.Run(ctx, o) })
	return cmd
}
