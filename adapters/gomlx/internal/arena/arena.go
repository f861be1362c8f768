// Package arena works round a leak in gomlx's go backend (compute v0.1.45).
//
// When the backend falls idle, it drops the chunks of its activation arena that the last execution did not use, and its
// munmap of them fails. So a small graph that runs between two large ones leaks nearly all of the large one's memory:
// over 500 MB a step for ResNet-18.
package arena

import (
	"reflect"
	"sync/atomic"

	"github.com/gomlx/compute"
)

// Hold keeps the go backend from falling idle until release is called. Meanwhile it runs a graph's operations one after
// another, each on all cores, unless it was opened with ops_parallel. Other backends are left alone.
func Hold(backend compute.Backend) (release func()) {
	if value := reflect.Indirect(reflect.ValueOf(backend)); value.Kind() == reflect.Struct {
		if field := value.FieldByName("NumLiveExecutions"); field.IsValid() && field.Type() == reflect.TypeFor[atomic.Int32]() {
			live := field.Addr().Interface().(*atomic.Int32)
			live.Add(1)
			return func() { live.Add(-1) }
		}
	}
	return func() {}
}
