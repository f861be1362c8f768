// The race detector makes zerolog's pool drop events, which are then allocated again.
//go:build !race

package logging_test

import (
	"io"
	"testing"

	"github.com/rs/zerolog"
)

func TestNoAllocation(t *testing.T) {
	c := eventful(t, zerolog.New(io.Discard))
	if n := testing.AllocsPerRun(100, func() {
		for range 6 {
			step(t, c, 1)
		}
	}); n != 0 {
		t.Errorf("six steps allocate %v times", n)
	}
}
