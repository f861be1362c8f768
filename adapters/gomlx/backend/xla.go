//go:build cgo && !noxla && ((linux && (amd64 || arm64)) || (darwin && arm64))

package backend

// The installer is a package of its own, which is left out so that nothing can be downloaded.
import _ "github.com/gomlx/go-xla/compute/xla" // registers "xla"
