package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/estune/estune/pkg/report"
)

func init() { commands = append(commands, newReportCommand) }

func newReportCommand() *cobra.Command {
	var out string
	cmd := &cobra.Command{
		Use:   "report LOG...",
		Short: "Explain one run, or compare several, in one HTML file",
		Long:  "Explain one run, or compare several, in one HTML file. A LOG is a run.jsonl or a run's folder.",
		RunE: func(cmd *cobra.Command, logs []string) error {
			if len(logs) == 0 {
				return errors.New("name at least one run.jsonl or run's folder; see 'estune report --help'")
			}
			var r report.Report
			if err := r.ReadFiles(logs...); err != nil {
				return err
			}
			if out == "-" {
				return r.Write(cmd.OutOrStdout())
			}
			path := reportPath(out, logs)
			if err := r.WriteFile(path); err != nil {
				return err
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "%sReport: %s\n", r.Summary(), path)
			return err
		},
	}
	cmd.Flags().StringVarP(&out, "out", "o", "", "file or folder to write to, or - for standard output (default: report.html beside one log, or here for several)")
	return cmd
}

func reportPath(out string, logs []string) string {
	isFolder := func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && info.IsDir()
	}
	switch {
	case out != "" && !isFolder(out):
		return out
	case out != "" || len(logs) > 1:
	case isFolder(logs[0]):
		out = logs[0]
	default:
		out = filepath.Dir(logs[0])
	}
	return filepath.Join(out, "report.html")
}
