package private

import (
	"sync"
	"sync/atomic"

	"github.com/gomlx/compute"
)

// The go backend's modes of running a graph's operations.
const (
	opsDynamic = iota
	opsParallel
)

var arenaMutex sync.Mutex

// KeepArena works round a leak in gomlx's go backend (compute v0.1.45).
//
// When that backend falls idle, it drops the chunks of its activation arena that the last execution did not use, and
// its munmap of them fails. So a small graph between two large ones leaks nearly all of the large one's memory: 500 MB a
// step for ResNet-18. With one more execution on its count it never falls idle, and reuses the chunks.
func KeepArena(goBackend compute.Backend) {
	arenaMutex.Lock()
	defer arenaMutex.Unlock()
	if mode := field(goBackend, "OpsExecutionType"); mode.Int() == opsDynamic {
		// This mode is parallel only while it counts a single execution.
		mode.SetInt(opsParallel)
	}
	at[atomic.Int32](goBackend, "NumLiveExecutions").Add(1)
}
