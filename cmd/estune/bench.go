package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/bench"
)

func init() { commands = append(commands, newBenchCommand) }

func newBenchCommand() *cobra.Command {
	var options bench.Options
	var images, text, configFile string
	var generated int
	var firstSeed uint64
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Compare the default settings with a learning-rate sweep on many small tasks",
		Long: "Compare the default settings with a learning-rate sweep on many small tasks.\n\n" +
			"Models of real size are in a second tier, in PyTorch: python -m adapters.python.bench.tier --help",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			file, err := config.Load(configFile)
			if err != nil {
				return err
			}
			options.Recipe = func(mode recipe.Mode) (recipe.Options, error) {
				inMode := *file
				inMode.Mode = mode
				return inMode.Start()
			}
			if cmd.Flags().Changed("generated") {
				return bench.RunGenerated(cmd.Context(), options, firstSeed, generated, cmd.OutOrStdout())
			}
			options.Progress = cmd.ErrOrStderr()
			if options.Images, err = data.Open(cmd.Context(), images, options.Progress); err != nil {
				return err
			}
			if options.Text, err = data.Open(cmd.Context(), text, options.Progress); err != nil {
				return err
			}
			table, err := bench.Run(cmd.Context(), options)
			if err != nil {
				return err
			}
			return table.Write(cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&images, "images", data.SampleImages, "name or path of the Fashion-MNIST data")
	flags.StringVar(&text, "text", data.SampleText, "name or path of the text")
	flags.StringSliceVar(&options.Tasks, "tasks", nil, fmt.Sprintf("tasks to run, of %v (default all)", bench.Tasks()))
	flags.StringSliceVar(&options.Methods, "methods", nil, fmt.Sprintf("ways to run estune, of %v (default all)", bench.Methods()))
	flags.StringVar(&options.Optimizer, "optimizer", "", fmt.Sprintf("run every task under one of %v, in place of its own", bench.OtherOptimizers()))
	flags.BoolVar(&options.SkipHeldOut, "skip-held-out", false, "leave out the tasks that are set aside, while working on a rule")
	flags.StringVar(&configFile, "config", "", "configuration `file` for estune's runs, to try other settings or plugins")
	flags.IntVar(&options.Seeds, "seeds", 3, "runs of each setting")
	flags.Float64Var(&options.Length, "length", 1, "multiplies the steps of each task, and of its sweep")
	flags.StringVar(&options.Dir, "out", "runs/bench", "folder of results; the sweeps that it has are not run again")
	flags.BoolVar(&options.Logs, "logs", false, "write the log of each of estune's runs")
	flags.BoolVar(&options.Export, "export", false, "write the tasks for the PyTorch runner of the peers")
	flags.IntVar(&generated, "generated", 0, "in place of the tasks, run this many that are drawn at random, and count the ruined runs")
	flags.Uint64Var(&firstSeed, "first-seed", 1_000_000, "the first seed of the generated tasks; work on a rule with lower ones")
	for _, other := range []string{"tasks", "seeds", "length", "logs", "export"} {
		cmd.MarkFlagsMutuallyExclusive("generated", other)
	}
	return cmd
}
