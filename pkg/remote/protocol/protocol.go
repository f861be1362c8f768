// Package protocol is the gRPC service between estune and a plugin in another process, generated from plugin.proto.
// Go plugins do not need it: see package remote.
package protocol

//go:generate go test .. -run ProtoHasEveryField -update
//go:generate protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. plugin.proto
//go:generate protoc --proto_path=estune_plugin=. --python_out=../python --pyi_out=../python estune_plugin/plugin.proto
