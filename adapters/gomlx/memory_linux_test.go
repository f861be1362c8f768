package gomlx_test

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/model"

	chosen "github.com/estune/estune/adapters/gomlx/backend"
	"github.com/estune/estune/adapters/gomlx/models"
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

// BenchmarkMemory takes the peak resident memory of ResNet-18 in a process each, without and with the default chain,
// which probes on these first steps. "copies" is the difference in copies of the weights.
func BenchmarkMemory(b *testing.B) {
	const sideVariable, weightsMB = "ESTUNE_MEMORY_SIDE", 11.22e6 * 4 / 1e6
	w := workload{"resnet18", "momentum", models.ResNet18(100, 64), 128, 4}
	if side := os.Getenv(sideVariable); side != "" {
		on, err := chosen.Open()
		check(b, err)
		trainer, batches := stepper(w.plain(on)), pictures(b, w.batch)
		if side == "tuned" {
			trainer = w.tuned(on, nil)
		}
		for i := range w.steps {
			timeStep(b, trainer, batches(i))
		}
		return
	}
	peak := func(side string) float64 {
		child := exec.CommandContext(b.Context(), os.Args[0], "-test.run=^$", "-test.bench=^BenchmarkMemory$", "-test.benchtime=1x")
		child.Env = append(os.Environ(), sideVariable+"="+side)
		if output, err := child.CombinedOutput(); err != nil {
			b.Fatalf("%v: %s", err, output)
		}
		return float64(child.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) * 1024 / 1e6
	}
	plain, tuned := peak("plain"), peak("tuned")
	b.ReportMetric(plain, "plain-MB")
	b.ReportMetric(tuned, "tuned-MB")
	b.ReportMetric((tuned-plain)/weightsMB, "copies")
	b.ReportMetric((tuned-2*weightsMB)/plain, "ratio-less-two-copies")
	b.ReportMetric(0, "ns/op")
}
