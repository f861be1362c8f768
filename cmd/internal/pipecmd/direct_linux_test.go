package pipecmd

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"
)

func directPipe(t *testing.T) (r, w direct) {
	t.Helper()
	var fds [2]int
	if err := syscall.Pipe(fds[:]); err != nil {
		t.Fatal(err)
	}
	r, w = direct{os.NewFile(uintptr(fds[0]), "r"), fds[0]}, direct{os.NewFile(uintptr(fds[1]), "w"), fds[1]}
	t.Cleanup(func() { _, _ = r.file.Close(), w.file.Close() })
	return r, w
}

// With one processor, each end moves only if the other gives the processor up while it waits.
func TestDirectCallsLetOtherGoroutinesAndTheCollectorRun(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	r, w := directPipe(t)
	sent := make([]byte, 300_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		defer w.file.Close()
		for _, part := range [][]byte{sent[:10], sent[10:200_000], sent[200_000:]} {
			if n, err := w.Write(part); n != len(part) || err != nil {
				t.Errorf("wrote %d of %d bytes: %v", n, len(part), err)
			}
			runtime.GC()
			time.Sleep(100 * time.Millisecond)
		}
	}()
	if got, err := io.ReadAll(r); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("read %d of %d bytes: %v", len(got), len(sent), err)
	}
}

func TestDirectWriteReportsAClosedPipe(t *testing.T) {
	r, w := directPipe(t)
	_ = r.file.Close()
	if _, err := w.Write([]byte("{}\n")); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("the error is %v", err)
	}
}
