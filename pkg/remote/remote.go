// Package remote runs a plugin in another process, on hashicorp/go-plugin over gRPC.
//
// A plugin's author implements chain.Plugin and calls Serve from main. A host calls Start, or names the program in a
// configuration file, and gets a chain.Plugin back.
package remote

import (
	"context"
	"time"

	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/estune/estune/pkg/remote/protocol"
)

const (
	// protocolVersion changes only when protocol's messages change in a way that older programs would misread.
	protocolVersion = 1
	serviceKey      = "estune"
	// chunkSize keeps every message well under gRPC's default limit of 4 MB.
	chunkSize = 1 << 20
	// windowSize is fixed, since gRPC otherwise measures the connection with pings, a second round trip for each step.
	windowSize = 4 * chunkSize

	maxMessageSize = 16 << 20
	maxStateSize   = 1 << 30
	// exitGrace is how long a plugin may take to exit once it has been told to, or its host has died.
	exitGrace = 2 * time.Second
)

var handshake = goplugin.HandshakeConfig{MagicCookieKey: "ESTUNE_PLUGIN", MagicCookieValue: "expected-smoothness"}

// versions lists the protocol versions that this release speaks. Host and plugin use the highest that they share.
func versions(server protocol.PluginServer) map[int]goplugin.PluginSet {
	return map[int]goplugin.PluginSet{protocolVersion: {serviceKey: &service{server: server}}}
}

// service binds the protocol to go-plugin. A host has no server.
type service struct {
	goplugin.NetRPCUnsupportedPlugin
	server protocol.PluginServer
}

func (s *service) GRPCServer(_ *goplugin.GRPCBroker, server *grpc.Server) error {
	protocol.RegisterPluginServer(server, s.server)
	return nil
}

func (*service) GRPCClient(_ context.Context, _ *goplugin.GRPCBroker, conn *grpc.ClientConn) (any, error) {
	return protocol.NewPluginClient(conn), nil
}
