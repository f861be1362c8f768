package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/estune/estune/pkg/runlog"
)

// readInput reads a file, the log in a run's folder, or standard input for "-", and names it in any error.
func readInput[T any](cmd *cobra.Command, path string, read func(io.Reader) (T, error)) (result T, err error) {
	if path == "-" {
		return read(cmd.InOrStdin())
	}
	path = runlog.Locate(path)
	file, err := os.Open(path)
	if err != nil {
		return result, err
	}
	defer file.Close()
	if result, err = read(file); err != nil {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return result, err
}

// optionalNumber is a flag whose target stays nil unless it is given.
type optionalNumber struct{ target **float64 }

func (optionalNumber) Type() string   { return "float" }
func (optionalNumber) String() string { return "" }

func (o optionalNumber) Set(text string) error {
	x, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return errors.New("it must be a number, with a point as its decimal mark")
	}
	*o.target = &x
	return nil
}

func printNotes(cmd *cobra.Command, notes []string) {
	for _, note := range notes {
		fmt.Fprintln(cmd.ErrOrStderr(), "estune: note:", note)
	}
}
