// Package pipecmd is the pipe subcommand, which estune and the Python package's small binary share.
package pipecmd

import (
	"errors"
	"fmt"
	"math"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/pipe"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/chainflags"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
	"github.com/estune/estune/pkg/schedule"
)

type flags struct {
	mode, rate, schedule, log, config string
	quiet                             bool
	options                           pipe.Options
}

// New returns the subcommand.
func New() *cobra.Command {
	var f flags
	cmd := &cobra.Command{
		Use:   "pipe",
		Short: "Tune a training loop in any language: JSON lines in, one reply line out for each",
		Long: `Reads one JSON line for each step of a training loop, and answers it with the step size to take, the size of the next
batch and what to measure next. A line that cannot be used is answered {"error": "..."} and changes nothing.`,
		Example: `  echo '{"loss": 0.71, "sample_grads": [[0.1, -0.2], [0.3, 0.0]]}' | estune pipe --steps 1000
  echo '{"loss": 0.71, "batch_size": 2, "grad_norm_sq": 0.05, "sample_grad_norm_sq": 0.07}' | estune pipe --lr 0.1`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.serve(cmd) },
	}
	set := cmd.Flags()
	set.Int64Var(&f.options.Steps, "steps", 0, "length of the run, in batches of the first size (default: unknown)")
	set.StringVar(&f.rate, "lr", "auto", "auto, or the loop's own step size")
	set.StringVar(&f.mode, "mode", "", "auto, guard or monitor (default: guard with a number for --lr, else auto)")
	set.StringVar(&f.schedule, "schedule", "", "constant, harmonic, polynomial or cosine (default: the step rule's own)")
	set.StringVar(&f.log, "log", "", "add the run's events to this `file`, for estune report")
	set.StringVar(&f.config, "config", "", "configuration `file` with the chain and its settings; flags override it")
	set.BoolVar(&f.options.Terse, "terse", false, "reply to a step with only what the loop must act on")
	set.BoolVar(&f.options.Ahead, "ahead", false, "add a plan for the next update to the replies, for a loop that does not wait")
	set.BoolVar(&f.quiet, "quiet", false, "leave warnings to the replies, and off standard error")
	return cmd
}

// plan lays the flags over the configuration file.
func (f *flags) plan() (*config.File, error) {
	o, err := config.Load(f.config)
	if err != nil {
		return nil, err
	}
	if f.options.Steps < 0 {
		return nil, fmt.Errorf("--steps is %d; it cannot be negative", f.options.Steps)
	}
	if f.rate != "auto" {
		rate, err := strconv.ParseFloat(f.rate, 64)
		if err != nil || !(rate > 0 && rate <= math.MaxFloat64) {
			return nil, fmt.Errorf("--lr is %q; it must be auto or a positive number", f.rate)
		}
		f.options.StepSize = chain.Known(rate)
	}
	err = chainflags.Flags{HasRate: f.rate != "auto", Mode: recipe.Mode(f.mode), Schedule: schedule.Kind(f.schedule)}.Apply(&o.Options)
	f.options.NeedsOwnStepSize = o.Mode == recipe.Guard
	return o, err
}

func (f *flags) serve(cmd *cobra.Command) (err error) {
	plan, err := f.plan()
	if err != nil {
		return err
	}
	if f.log != "" {
		log, openErr := runlog.Open(f.log)
		if openErr != nil {
			return openErr
		}
		defer func() { err = errors.Join(err, log.Close()) }()
		plan.Logger, f.options.Log, log.Warnings = log.Logger, log.Logger, cmd.ErrOrStderr()
	}
	c, err := plan.NewChain()
	if err != nil {
		return err
	}
	if c.Warnings = cmd.ErrOrStderr(); f.quiet {
		c.Warnings = nil
	}
	return errors.Join(pipe.NewServer(c, f.options).Serve(directly(cmd.InOrStdin(), cmd.OutOrStdout())), c.Close())
}
