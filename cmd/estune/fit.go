package main

import (
	"encoding/json"
	"io"

	"github.com/spf13/cobra"

	"github.com/estune/estune/cmd/internal/analysis"
)

func init() { commands = append(commands, newFitCommand) }

func newFitCommand() *cobra.Command {
	var (
		fStar             *float64
		asJSON, residuals bool
	)
	cmd := &cobra.Command{
		Use:   "fit FILE",
		Short: "Fit A, B and C to a run's log or to a table of measurements",
		Long: "Fit E‖g‖² ≈ 2A(f − f*) + B‖∇f‖² + C. FILE is a run.jsonl, a run's folder, or CSV or JSON lines with the columns\n" +
			"loss, full_grad_norm_sq and grad_second_moment. - is standard input.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			result, err := readInput(cmd, args[0], func(r io.Reader) (*analysis.Result, error) {
				return analysis.Read(r, fStar)
			})
			if err != nil {
				return err
			}
			printNotes(cmd, result.Notes)
			switch out := cmd.OutOrStdout(); {
			case asJSON:
				return json.NewEncoder(out).Encode(result)
			case residuals:
				return result.WriteResiduals(out)
			default:
				return result.WriteText(out)
			}
		},
	}
	cmd.Flags().Var(optionalNumber{&fStar}, "f-star", "the lowest value of the loss (default: estimated for a log; for a table 0, or the smallest loss if any is negative)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	cmd.Flags().BoolVar(&residuals, "residuals", false, "print each measurement with its fitted value and residual, as CSV")
	cmd.MarkFlagsMutuallyExclusive("json", "residuals")
	return cmd
}
