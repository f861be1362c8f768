package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/estune/estune/cmd/internal/bound"
	"github.com/estune/estune/pkg/schedule"
)

func init() { commands = append(commands, newBoundCommand) }

func newBoundCommand() *cobra.Command {
	var (
		request              bound.Request
		rate, smoothnessFile string
		asJSON               bool
	)
	cmd := &cobra.Command{
		Use:   "bound [FILE]",
		Short: "Print what Theorem 1 guarantees, from flags or from a run's log",
		Long: "Print the constants, the largest admissible step, the bound on min E‖∇f‖² after K steps and the steps needed for a\n" +
			"target. FILE is a run.jsonl, a run's folder, or CSV or JSON lines with the columns step_size and loss.",
		Example: "  estune bound --L 2 --A 3 --B 2 --C 0.75 --batch 32 --gap 5 --steps 2000 --target 0.01\n" +
			"  estune bound --sampler replacement --smoothness 1,2,9 --best --batch 2\n  estune bound runs/first",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if rate != "auto" {
				if request.StepSize, err = strconv.ParseFloat(rate, 64); err != nil || request.StepSize == 0 {
					return fmt.Errorf("--lr is %q; it must be auto or a number above 0", rate)
				}
			}
			if smoothnessFile != "" {
				if request.Smoothness, err = readInput(cmd, smoothnessFile, bound.ReadSmoothness); err != nil {
					return err
				}
			}
			ask := func(file io.Reader) (*bound.Answer, error) { return bound.Ask(request, file) }
			var answer *bound.Answer
			if len(args) == 0 {
				answer, err = ask(nil)
			} else {
				answer, err = readInput(cmd, args[0], ask)
			}
			if err != nil {
				return err
			}
			if printNotes(cmd, answer.Notes); asJSON {
				return json.NewEncoder(cmd.OutOrStdout()).Encode(answer)
			}
			return answer.WriteText(cmd.OutOrStdout())
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.Var(optionalNumber{&request.L}, "L", "smoothness of the loss (default: the log's, or 1)")
	f.Var(optionalNumber{&request.A}, "A", "constant A (default: the log's, or 0)")
	f.Var(optionalNumber{&request.B}, "B", "constant B (default: the log's, or 1)")
	f.Var(optionalNumber{&request.C}, "C", "constant C (default: the log's, or 1)")
	f.Var(optionalNumber{&request.Gap}, "gap", "f(x₀) − f* (default: from the file's first loss, or 1)")
	f.Var(optionalNumber{&request.FStar}, "f-star", "the lowest value of the file's loss (default: the log's, or 0)")
	f.IntVar(&request.Batch, "batch", 0, "batch size; --A, --B and --C are then those of one sample")
	f.StringVar((*string)(&request.Sampler), "sampler", "", "take A, B and C from Proposition 1: normal, replacement, independent or tau-nice")
	f.IntVar(&request.Samples, "samples", 0, "size of the data set, each sample with the smoothness --L (default 50000)")
	f.Float64SliceVar(&request.Smoothness, "smoothness", nil, "each sample's smoothness, separated by commas")
	f.StringVar(&smoothnessFile, "smoothness-file", "", "the same, as the column smoothness of a table")
	f.Float64Var(&request.Heterogeneity, "heterogeneity", 0, "f* minus the mean of the samples' own lowest losses")
	f.Float64SliceVar(&request.Probabilities, "probabilities", nil, "each sample's probability, separated by commas (default: uniform)")
	f.BoolVar(&request.Best, "best", false, "use and print the probabilities that minimise A")
	f.StringVar((*string)(&request.Schedule), "schedule", "", "constant, harmonic, polynomial or cosine (default: all)")
	f.Float64Var(&request.Power, "power", schedule.DefaultPower, "exponent of the polynomial schedule")
	f.StringVar(&rate, "lr", "auto", "first step size, or auto for the one that makes each bound least")
	f.Int64Var(&request.Steps, "steps", 0, "number of steps K (default: the file's, or 1000)")
	f.Var(optionalNumber{&request.Target}, "target", "wanted bound on ‖∇f‖² (default: 1% of 2·L·gap)")
	f.BoolVar(&asJSON, "json", false, "print one JSON object")
	cmd.MarkFlagsMutuallyExclusive("smoothness", "smoothness-file")
	cmd.MarkFlagsMutuallyExclusive("probabilities", "best")
	return cmd
}
