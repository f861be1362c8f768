package gomlx_test

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	chosen "github.com/estune/estune/adapters/gomlx/backend"
	"github.com/estune/estune/adapters/gomlx/models"
)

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
