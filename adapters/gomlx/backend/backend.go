// Package backend opens a gomlx backend without going to the network.
package backend

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gomlx/compute"
	_ "github.com/gomlx/compute/gobackend" // registers "go"
)

// Open returns the backend that GOMLX_BACKEND names, or the portable "go" backend. XLA is there in builds with cgo,
// and uses a PJRT plugin that is already installed: none is ever downloaded.
func Open() (compute.Backend, error) {
	config := cmp.Or(strings.TrimSpace(os.Getenv(compute.ConfigEnvVar)), "go")
	name, _, _ := strings.Cut(config, ":")
	if known := slices.Sorted(slices.Values(compute.List())); !slices.Contains(known, name) {
		return nil, fmt.Errorf("%s=%s names no backend of this build, which has: %s (xla needs a build with cgo)",
			compute.ConfigEnvVar, config, strings.Join(known, ", "))
	}
	backend, err := compute.NewWithConfig(config)
	if err != nil {
		return nil, fmt.Errorf("opening the backend %s=%s: %w", compute.ConfigEnvVar, config, err)
	}
	return backend, nil
}
