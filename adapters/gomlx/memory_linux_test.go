package gomlx_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/model"

	estune "github.com/estune/estune/adapters/gomlx"
	chosen "github.com/estune/estune/adapters/gomlx/backend"
	"github.com/estune/estune/adapters/gomlx/models"
	"github.com/estune/estune/adapters/recipe"
)

func TestMemoryIsFlatWhenActivationsFillSeveralArenaChunks(t *testing.T) {
	if testing.Short() {
		t.Skip("takes 600 MB")
	}
	wide := func(scope *model.Scope, x *graph.Node) *graph.Node {
		hidden := graph.Square(layers.NewDense(scope.In("hidden"), x, 1<<14).WithBias(false).Done())
		return graph.ReduceAndKeep(graph.Square(hidden), graph.ReduceMean, -1)
	}
	options, _ := recorded(t, fixedStep(1e-6))
	trainer := newTrainer(wide, sgd(), options)
	var peaks []int64
	for range 4 {
		step(t, trainer, draw(0, 1000))
		var usage syscall.Rusage
		check(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		peaks = append(peaks, int64(usage.Maxrss)>>10) //nolint:unconvert // It is int32 on some machines.
	}
	if peaks[3]-peaks[2] > 100 {
		t.Errorf("the peak grew from step to step: %v MB", peaks)
	}
}

// averaging stands for auto mode at its largest, which that reaches only later in a run.
const averaging = "averaging"

// BenchmarkMemory trains a model that is nearly all weights, in a process for each mode, over first steps that are
// probed. Its figures are in copies of the weights. "held" is the most that the adapter keeps on the device between steps, and
// "kept" its copy for recovery, which is on the host. "peak" is the peak resident memory over plain gomlx's, less "kept".
func BenchmarkMemory(b *testing.B) {
	const sideVariable = "ESTUNE_MEMORY_SIDE"
	if side := os.Getenv(sideVariable); side != "" {
		trainForMemory(b, side)
		return
	}
	measure := func(side string) (peak, held, kept float64) {
		child := exec.CommandContext(b.Context(), os.Args[0], "-test.run=^$", "-test.bench=^BenchmarkMemory$", "-test.benchtime=1x")
		// Garbage, and what malloc holds on to, would hide the copies.
		child.Env = append(os.Environ(), sideVariable+"="+side, "GOGC=5", "MALLOC_MMAP_THRESHOLD_=65536")
		output, err := child.CombinedOutput()
		_, figures, _ := strings.Cut(string(output), "copies:")
		if _, unread := fmt.Sscan(figures, &peak, &held, &kept); err != nil || unread != nil {
			b.Fatalf("%v: %s", err, output)
		}
		return peak, held, kept
	}
	plain, _, _ := measure("plain")
	b.ReportMetric(plain, "plain-peak")
	for _, mode := range []recipe.Mode{averaging, recipe.Guard, recipe.Monitor} {
		peak, held, kept := measure(string(mode))
		b.ReportMetric(held, string(mode)+"-held")
		b.ReportMetric(kept, string(mode)+"-kept")
		b.ReportMetric(peak-plain-kept, string(mode)+"-peak")
	}
	b.ReportMetric(0, "ns/op")
}

func trainForMemory(b *testing.B, side string) {
	w := workload{"mlp", "momentum", models.MLP(10, 2048, 2048, 2048, 2048, 2048, 2048), 8, 6}
	on, err := chosen.Open()
	check(b, err)
	plain, batches := w.plain(on), w.batches(b)
	trainer, store := stepper(plain), plain.Store()
	if side != "plain" {
		options := estune.Options{Recipe: recipe.Options{Mode: recipe.Mode(side)}}
		if side == averaging {
			options, _ = recorded(b, shrinking(0.01, 1), asking(allSums))
		}
		tuned := w.tuned(on, options)
		trainer, store = tuned, tuned.Store()
	}
	copiesIn := func(scope string) (copies float64) {
		for v := range store.Scope(scope).IterVariables() {
			copies += float64(v.Shape().Size()) / float64(models.Parameters(store))
		}
		return copies
	}
	var held float64
	for i := range w.steps {
		timeStep(b, trainer, batches(i))
		held = max(held, copiesIn("/estune")-copiesIn("/estune/good"))
	}
	var usage syscall.Rusage
	check(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	fmt.Println("copies:", float64(usage.Maxrss)*1024/4/float64(models.Parameters(store)), held, copiesIn("/estune/good"))
}
