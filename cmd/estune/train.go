package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/estune/estune/adapters/gomlx/data"
	training "github.com/estune/estune/adapters/gomlx/run"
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
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := settle(); err != nil {
			return err
		}
		ctx, stop := interruptible(cmd.Context())
		defer stop()
		o.Progress = cmd.ErrOrStderr()
		summary, err := training.Train(ctx, o)
		if summary != nil {
			fmt.Fprint(cmd.OutOrStdout(), summary)
		}
		return err
	}
	return cmd
}

// settingsFlags adds the flags that train and study share. Call settle once they are parsed.
func settingsFlags(cmd *cobra.Command, s *training.Settings) (settle func() error) {
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&s.Model, "model", "", strings.Join(training.Models(), ", ")+" (default: to suit the data)")
	flags.IntVar(&s.Width, "width", 0, "the model's width (default: mlp 256, cnn 16, resnet18 and transformer 64)")
	flags.StringVar(&s.Data, "data", "", "a path, or a name: "+data.FashionMNIST+" or "+data.CIFAR100+" (default: an embedded sample)")
	flags.StringVar(&s.Optimizer, "optimizer", "", strings.Join(training.Optimizers(), ", ")+" (default: to suit the model)")
	flags.StringVar(&s.Rate, "lr", "", "auto, or a rate of your own, which is kept under the cap (default auto)")
	flags.StringVar((*string)(&s.Schedule), "schedule", "", "constant, harmonic, polynomial or cosine (default: cosine for --lr auto, else constant)")
	weightDecay := flags.Float64("weight-decay", 0, "weight decay (default: adamw 0.01, resnet18 with momentum 0.0005, else 0)")
	flags.IntVar(&s.Batch, "batch", 0, "the starting batch size (default: to suit the model)")
	flags.IntVar(&s.Steps, "steps", 0, "the run's length, in batches of the starting size (default: to suit the model)")
	flags.Float64Var(&s.Epochs, "epochs", 0, "the run's length, in passes over the data")
	seed := flags.Int64("seed", 1, "the seed of the weights, the batches and the augmentation")
	flags.StringVar(&s.Config, "config", "", "a configuration `file` for the chain of plugins")
	return func() (err error) {
		// In the options, a zero value means that a flag was not given.
		flags.Visit(func(flag *pflag.Flag) {
			switch value := flag.Value.String(); {
			case value == "":
				err = fmt.Errorf("--%s is empty", flag.Name)
			case flag.Name == "seed" || flag.Name == "weight-decay" || flag.Value.Type() == "string":
			case value == "0" || value == "0s" || value[0] == '-':
				err = fmt.Errorf("--%s is %s; it must be above 0", flag.Name, value)
			}
		})
		if flags.Changed("weight-decay") {
			s.WeightDecay = weightDecay
		}
		if flags.Changed("seed") {
			s.Seed = seed
		}
		return err
	}
}

// interruptible ends the context at the first SIGINT or SIGTERM. A second one ends the process.
func interruptible(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}
