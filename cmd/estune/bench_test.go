package main

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// BenchmarkCommands times the commands that read steps, each as a process, on a short run and a long one.
func BenchmarkCommands(b *testing.B) {
	for _, steps := range []int{1e3, 1e6} {
		dir := b.TempDir()
		writeSteps(b, dir, steps)
		for _, line := range []string{
			"pipe --terse", "pipe --log run.jsonl", "fit run.jsonl", "fit table.csv", "replay run.jsonl", "report run.jsonl",
			"bound run.jsonl", "plugins",
		} {
			input, err := os.Open(filepath.Join(dir, "steps.jsonl"))
			if err != nil {
				b.Fatal(err)
			}
			cmd, complaints := exec.CommandContext(b.Context(), "estune", strings.Fields(line)...), new(strings.Builder)
			cmd.Dir, cmd.Stdin, cmd.Stderr = dir, input, complaints
			began := time.Now()
			if err := cmd.Run(); err != nil {
				b.Fatal(line, err, complaints)
			}
			fmt.Printf("%7d steps  %-22s %6.2f s\n", steps, line, time.Since(began).Seconds())
			input.Close()
		}
	}
	b.ReportMetric(0, "ns/op")
}

func writeSteps(b *testing.B, dir string, steps int) {
	create := func(name string) (io.Writer, func()) {
		file, err := os.Create(filepath.Join(dir, name))
		if err != nil {
			b.Fatal(err)
		}
		buffer := bufio.NewWriter(file)
		return buffer, func() { _, _ = buffer.Flush(), file.Close() }
	}
	lines, closeLines := create("steps.jsonl")
	defer closeLines()
	table, closeTable := create("table.csv")
	defer closeTable()
	fmt.Fprintln(table, "loss,full_grad_norm_sq,grad_second_moment")
	random := rand.New(rand.NewPCG(1, 1))
	for k := range steps {
		gap := 1 / (1 + 100*float64(k)/float64(steps))
		full, noise := gap*(0.5+random.Float64()), (2*gap+0.3)*(0.9+random.Float64()/5)
		fmt.Fprintf(lines, `{"loss":%g,"batch_size":32,"grad_norm_sq":%g,"sample_grad_norm_sq":%g,`+
			`"probe":{"curvature":%g,"step_norm_sq":1}}`+"\n", gap+random.NormFloat64()/100, full+noise/32, full+noise, 1+gap)
		fmt.Fprintf(table, "%g,%g,%g\n", gap, full, full+noise)
	}
}
