package pipecmd

import (
	"io"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// The runtime interrupts a wait every 10 to 20 ms. After so many interruptions, a step is too slow to gain anything.
	interruptions = 4
	// atomicWrite is what a pipe that is ready takes without blocking.
	atomicWrite = 4096
)

// direct makes a file's system calls without telling Go's scheduler. An ordinary call after a pause wakes the runtime's
// monitor thread, whose polling costs a loop that is using every core about 40 µs a step.
type direct struct {
	file *os.File
	fd   int
}

func directly(in io.Reader, out io.Writer) (io.Reader, io.Writer) {
	if in != os.Stdin || out != os.Stdout {
		return in, out
	}
	return direct{os.Stdin, unix.Stdin}, direct{os.Stdout, unix.Stdout}
}

func (d direct) Read(p []byte) (int, error) {
	switch n := d.try(unix.SYS_READ, unix.POLLIN, p); {
	case n > 0:
		return n, nil
	case n == 0 && len(p) > 0:
		return 0, io.EOF // A terminal says so only once.
	}
	return d.file.Read(p)
}

func (d direct) Write(p []byte) (int, error) {
	n := max(0, d.try(unix.SYS_WRITE, unix.POLLOUT, p[:min(len(p), atomicWrite)]))
	if n == len(p) {
		return n, nil
	}
	rest, err := d.file.Write(p[n:])
	return n + rest, err
}

// try returns -1 after a fault or a long wait, which it leaves to the ordinary call. It waits in ppoll, because that,
// unlike read, returns when the runtime signals that it wants the processor.
func (d direct) try(call uintptr, event int16, p []byte) int {
	poll := unix.PollFd{Fd: int32(d.fd), Events: event}
	for range interruptions {
		ready, _, _ := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&poll)), 1, 0, 0, 0, 0)
		if ready == 1 {
			n, _, _ := unix.RawSyscall(call, uintptr(d.fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
			return int(n)
		}
		runtime.Gosched()
	}
	return -1
}
