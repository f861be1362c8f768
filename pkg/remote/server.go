package remote

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/remote/protocol"
	"github.com/estune/estune/pkg/settings"
)

// server answers the protocol with a chain.Plugin.
type server struct {
	protocol.UnimplementedPluginServer
	settings       []settings.Setting
	build          func(settingsJSON string) (chain.Plugin, error)
	stdout, stderr *os.File

	mu     sync.Mutex
	plugin chain.Plugin
}

func decodeSettings(data string, into any) error {
	if data == "" {
		return nil
	}
	decoder := json.NewDecoder(strings.NewReader(data))
	decoder.DisallowUnknownFields()
	return decoder.Decode(into)
}

// guarded runs the author's code, one call at a time, and turns a panic into an error.
func (s *server) guarded(call func() error) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() {
		if cause := recover(); cause != nil {
			fmt.Fprintf(s.stderr, "panic: %v\n%s", cause, debug.Stack())
			err = fmt.Errorf("it panicked: %v", cause)
		}
	}()
	return call()
}

// withCode marks an error as the plugin's own, as opposed to the connection's.
func withCode(code codes.Code, err error) error {
	if err == nil {
		return nil
	}
	return status.Error(code, text(err.Error()))
}

func (s *server) Describe(context.Context, *protocol.Empty) (*protocol.Description, error) {
	return &protocol.Description{Settings: mirror[[]*protocol.Setting](s.settings)}, nil
}

func (s *server) Configure(_ context.Context, request *protocol.Settings) (spec *protocol.Spec, err error) {
	err = s.guarded(func() error {
		// go-plugin has redirected both into a gRPC stream, which loses a dying program's last words.
		os.Stdout, os.Stderr = s.stdout, s.stderr
		plugin, err := s.build(request.Json)
		if err != nil {
			return err
		}
		s.plugin, spec = plugin, mirror[*protocol.Spec](new(plugin.Spec()))
		_, spec.Stateful = plugin.(chain.Stateful)
		return nil
	})
	return spec, withCode(codes.InvalidArgument, err)
}

func (s *server) Steps(stream protocol.Plugin_StepsServer) error {
	var (
		grads gradDecoder
		out   chain.Output
	)
	for {
		request, err := stream.Recv()
		if err != nil {
			return unlessEOF(err)
		}
		if grads.add(request); request.Input == nil {
			continue
		}
		in := decodeInput(request.Input)
		if in.Observation.SampleGrads, err = grads.take(); err != nil {
			return err
		}
		out.Reset()
		err = s.guarded(func() error { return s.plugin.Step(in, &out) })
		reply := encodeOutput(&out)
		if err != nil {
			reply = &protocol.Output{Error: new(text(err.Error()))}
		}
		if err := stream.Send(reply); err != nil {
			return err
		}
	}
}

func (s *server) Save(_ *protocol.Empty, stream protocol.Plugin_SaveServer) error {
	var state []byte
	err := s.guarded(func() (err error) {
		state, err = s.plugin.(chain.Stateful).Save()
		return err
	})
	if err != nil {
		return withCode(codes.Aborted, err)
	}
	for data := range slices.Chunk(state, chunkSize) {
		if err := stream.Send(&protocol.StateChunk{Data: data}); err != nil {
			return err
		}
	}
	return nil
}

func (s *server) Restore(stream protocol.Plugin_RestoreServer) error {
	state, version, err := receiveState(stream.Recv)
	if err != nil {
		return err
	}
	if err := s.guarded(func() error { return s.plugin.(chain.Stateful).Restore(version, state) }); err != nil {
		return withCode(codes.Aborted, err)
	}
	return stream.SendAndClose(&protocol.Empty{})
}

func (s *server) Close(context.Context, *protocol.Empty) (*protocol.Empty, error) {
	return &protocol.Empty{}, withCode(codes.Aborted, s.closePlugin())
}

func (s *server) closePlugin() error {
	return s.guarded(func() error {
		closer, ok := s.plugin.(io.Closer)
		if s.plugin = nil; !ok {
			return nil
		}
		return closer.Close()
	})
}

// receiveState joins the chunks of a saved state.
func receiveState(next func() (*protocol.StateChunk, error)) (state []byte, version int, err error) {
	for {
		chunk, err := next()
		if err != nil {
			return state, version, unlessEOF(err)
		}
		if len(state)+len(chunk.Data) > maxStateSize {
			return nil, 0, fmt.Errorf("its state is over the limit of %d MiB", maxStateSize>>20)
		}
		state, version = append(state, chunk.Data...), int(chunk.Version)
	}
}

func unlessEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
