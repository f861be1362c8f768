package reduce

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"
)

// BenchmarkSideBySide prints Batch.Finish's time beside NumPy's, PyTorch's and that of merely reading the input.
//
//	ESTUNE_TEST_PYTHON=python GOEXPERIMENT=simd go test ./pkg/reduce -run '^$' -bench SideBySide
func BenchmarkSideBySide(b *testing.B) {
	peers := startPeers(b)
	fmt.Printf("\n%-8s %7s %9s %10s %7s %9s %8s %9s %9s\n", "type", "rows", "width", "time", "GB/s", "of a read", "NumPy ×", "PyTorch ×", "streamed")
	compare[float32](peers, [][2]int{{10, 100}, {32, 313}, {64, 1563}, {128, 7813}, {128, 78125}, {128, 781250}, {16, 6250000}, {1000000, 100}})
	compare[float64](peers, [][2]int{{10, 100}, {64, 1563}, {128, 78125}, {128, 781250}})
	b.ReportMetric(0, "ns/op")
}

type peerTimer func(rows, width int, dtype string) (numpy, torch float64)

func startPeers(b *testing.B) peerTimer {
	python := os.Getenv("ESTUNE_TEST_PYTHON")
	if python == "" {
		return func(int, int, string) (numpy, torch float64) { return math.NaN(), math.NaN() }
	}
	cmd := exec.Command(python, "testdata/peers.py")
	cmd.Stderr = os.Stderr
	var in io.WriteCloser
	out, err := cmd.StdoutPipe()
	if err == nil {
		in, err = cmd.StdinPipe()
	}
	if err != nil || cmd.Start() != nil {
		b.Fatal("cannot start", python, err)
	}
	b.Cleanup(func() { _, _ = in.Close(), cmd.Wait() })
	answers := bufio.NewReader(out)
	return func(rows, width int, dtype string) (numpy, torch float64) {
		fmt.Fprintln(in, rows, width, dtype)
		if _, err := fmt.Fscanln(answers, &numpy, &torch); err != nil {
			b.Fatal(err)
		}
		return numpy, torch
	}
}

func compare[T Float](peers peerTimer, shapes [][2]int) {
	for _, shape := range shapes {
		dtype, values := fmt.Sprintf("%T", T(0)), shape[0]*shape[1]
		numpy, torch := peers(shape[0], shape[1], dtype)
		flat, mean := slices.Repeat([]T{0.5}, values), make([]T, shape[1])
		rows := slices.Collect(slices.Chunk(flat, shape[1]))
		raw := unsafe.Slice((*byte)(unsafe.Pointer(&flat[0])), values*int(unsafe.Sizeof(flat[0])))
		var batch Batch[T]
		ours := leastSeconds(values, func() { _, _ = batch.Finish(mean, Parts[T]{Grads: rows}) })
		streamed := leastSeconds(values, func() {
			for i := range rows {
				_ = batch.Add(Parts[T]{Grads: rows[i : i+1]})
			}
			_, _ = batch.Finish(mean, Parts[T]{})
		})
		ofRead := "in cache"
		if len(raw) > 100<<20 {
			ofRead = fmt.Sprintf("%.0f%%", 100*leastSeconds(values, func() { readAll(raw) })/ours)
		}
		fmt.Printf("%-8s %7d %9d %8.1fµs %7.1f %9s %8.2f %9.2f %4.1f GB/s\n", dtype, shape[0], shape[1], ours*1e6,
			float64(len(raw))/ours/1e9, ofRead, numpy/ours, torch/ours, float64(len(raw))/streamed/1e9)
		runtime.GC()
	}
}

// readAll measures the memory's bandwidth: on every core, the runtime's vectorised search for a byte that is absent.
func readAll(data []byte) {
	var readers sync.WaitGroup
	for part := range slices.Chunk(data, len(data)/runtime.GOMAXPROCS(0)+1) {
		readers.Go(func() {
			if bytes.IndexByte(part, 1) >= 0 {
				panic("the search ended early")
			}
		})
	}
	readers.Wait()
}

// leastSeconds times a job as testdata/peers.py does.
func leastSeconds(values int, job func()) float64 {
	calls, least := max(1, 300_000/values), math.Inf(1)
	job()
	for tries, begun := 0, time.Now(); tries < 3 || time.Since(begun) < 100*time.Millisecond; tries++ {
		start := time.Now()
		for range calls {
			job()
		}
		least = min(least, time.Since(start).Seconds()/float64(calls))
	}
	return least
}
