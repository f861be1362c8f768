package main

import (
	"context"

	"github.com/spf13/cobra"

	training "github.com/estune/estune/cmd/internal/run"
)

func init() { commands = append(commands, newTrainCommand) }

func newTrainCommand() *cobra.Command {
	var o training.Options
	cmd := &cobra.Command{
		Use:   "train",
		Short: "Train a built-in model, with no learning rate to choose",
		Example: `  estune train
  estune train --model resnet18 --data cifar-100 --epochs 40
  estune train --model transformer --data book.txt --out book
  estune train --resume --out book`,
		Args: cobra.NoArgs,
	}
	settle := settingsFlags(cmd, &o.Settings)
	flags := cmd.Flags()
	flags.StringVar((*string)(&o.Settings.Sampler), "sampler", "", "normal, replacement, independent or tau-nice (default normal)")
	flags.BoolVar(&o.Settings.FixedBatch, "fixed-batch", false, "never grow the batch")
	flags.StringVar(&o.Out, "out", "", "the run's `folder` (default: a new one in "+training.DefaultParent+"/)")
	flags.BoolVar(&o.Resume, "resume", false, "go on with the run in --out, or with the latest in "+training.DefaultParent+"/")
	flags.DurationVar(&o.CheckpointEvery, "checkpoint-every", training.DefaultCheckpointEvery, "the time between checkpoints")
	flags.BoolVar(&o.TensorBoard, "tensorboard", false, "also write TensorBoard events into the run's folder")
	cmd.RunE = trainingAction(settle, &o.Progress, func(ctx context.Context) (*training.Summary, error) { return training.Train(ctx, o) })
	return cmd
}
