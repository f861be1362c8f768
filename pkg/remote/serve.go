package remote

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"reflect"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
	"github.com/estune/estune/pkg/settings"
)

// Serve is the whole of a plugin's main: it answers the host that started the program, and returns when that is done
// with it. build gets the user's settings in a struct, whose fields have `json` and `doc` tags; use struct{} for none.
// Nothing may be printed to standard output before Serve is called.
func Serve[S any, P chain.Plugin](build func(S) (P, error)) {
	if os.Getenv(handshake.MagicCookieKey) != handshake.MagicCookieValue {
		fmt.Fprintln(os.Stderr, "This program is an estune plugin. Name it under `external` in the configuration file, and estune starts it.")
		os.Exit(1)
	}
	s := &server{
		settings: settings.Describe(reflect.TypeFor[S]()),
		build: func(data string) (chain.Plugin, error) {
			var values S
			if err := decodeSettings(data, &values); err != nil {
				return nil, err
			}
			return build(values)
		},
		stdout: os.Stdout, stderr: os.Stderr,
	}
	// A job scheduler signals every process of a job, and the host still needs the plugin's state for its last
	// checkpoint. SIGPIPE follows the host's death, and would leave no time to clean up.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt, syscall.SIGTERM, syscall.SIGPIPE)
	go exitWithHost(s)
	serve(s)
}

func serve(s protocol.PluginServer) {
	goplugin.Serve(&goplugin.ServeConfig{
		HandshakeConfig:  handshake,
		VersionedPlugins: versions(s),
		Logger:           hclog.New(&hclog.LoggerOptions{Level: hclog.Error, Output: os.Stderr, DisableTime: true}),
		GRPCServer: func(options []grpc.ServerOption) *grpc.Server {
			return grpc.NewServer(append(options,
				grpc.StaticStreamWindowSize(windowSize), grpc.StaticConnWindowSize(windowSize), grpc.MaxRecvMsgSize(maxMessageSize))...)
		},
	})
}

// exitWithHost waits for the end of standard input, a pipe that the host holds open for as long as it lives.
// go-plugin by itself would serve for ever.
func exitWithHost(s *server) {
	_, _ = io.Copy(io.Discard, os.Stdin)
	if dir := os.Getenv(goplugin.EnvUnixSocketDir); dir != "" {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if entry.Type() == fs.ModeSocket {
				_ = os.Remove(filepath.Join(dir, entry.Name()))
			}
		}
		_ = os.Remove(dir)
	}
	time.AfterFunc(exitGrace, func() { os.Exit(1) })
	_ = s.closePlugin()
	os.Exit(1)
}
