package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/estune/estune/adapters/gomlx/data"
	training "github.com/estune/estune/cmd/internal/run"
)

// settingsFlags adds the flags that train and study share. Call settle once they are parsed.
func settingsFlags(cmd *cobra.Command, s *training.Settings) (settle func() error) {
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&s.Model, "model", "", strings.Join(training.Models(), ", ")+" (default: to suit the data)")
	flags.IntVar(&s.Width, "width", 0, "the model's width (default: mlp 256, cnn 16, resnet18 and transformer 64)")
	flags.StringVar(&s.Data, "data", "", "a path, or a name: "+data.FashionMNIST+" or "+data.CIFAR100+" (default: an embedded sample)")
	flags.StringVar(&s.Optimizer, "optimizer", "", strings.Join(training.Optimizers(), ", ")+" (default: to suit the model)")
	flags.StringVar(&s.Rate, "lr", "", "auto, or a rate of your own, which is guarded and kept under the cap (default auto)")
	flags.StringVar((*string)(&s.Schedule), "schedule", "", "constant, harmonic, polynomial or cosine (default: the automatic step's own decay, else constant)")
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

// trainingAction prints what work returns. The first SIGINT or SIGTERM ends its context, and a second one the process.
func trainingAction[Result any](settle func() error, progress *io.Writer, work func(context.Context) (*Result, error)) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		if err := settle(); err != nil {
			return err
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		context.AfterFunc(ctx, stop)
		*progress = cmd.ErrOrStderr()
		result, err := work(ctx)
		if result != nil {
			fmt.Fprint(cmd.OutOrStdout(), result)
		}
		return err
	}
}
