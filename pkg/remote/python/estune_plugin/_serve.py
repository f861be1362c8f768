"""The plugin's side of hashicorp/go-plugin: the handshake, its three services, and exiting with the host."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from ._plugin import Plugin
from ._service import Service

PROTOCOL_VERSION = 1
EXIT_GRACE_SECONDS = 2.0
SERVING = b"\x08\x01"  # grpc.health.v1.HealthCheckResponse(status=SERVING)
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    # A fixed window, since gRPC otherwise measures the connection with pings.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
]


def serve[Settings](build: Callable[[Settings], Plugin], settings: type[Settings]) -> None:
    """Answer the host that started this program, until it is done with it.

    settings is a dataclass, which build gets with the user's values. Print nothing to standard output before this call.
    """
    if os.environ.get("ESTUNE_PLUGIN") != "expected-smoothness":
        sys.exit("This program is an estune plugin. Name it under `external` in the configuration file.")
    # The host needs the plugin's state for its last checkpoint after a signal to the whole job.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)

    service, finished = Service(build, settings), threading.Event()
    socket = os.path.join(os.environ["PLUGIN_UNIX_SOCKET_DIR"], "plugin")
    server = grpc.server(
        ThreadPoolExecutor(max_workers=8),
        handlers=[service.handler(), *_go_plugin_handlers(finished)],
        options=SERVER_OPTIONS,
    )
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    threading.Thread(target=_exit_with_host, args=(service, socket), daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        print(f"1|{PROTOCOL_VERSION}|unix|{socket}|grpc", flush=True)
    finished.wait()
    server.stop(grace=EXIT_GRACE_SECONDS / 4).wait()


def _go_plugin_handlers(finished: threading.Event) -> Iterator[grpc.GenericRpcHandler]:
    def check(request: bytes, context: grpc.ServicerContext) -> bytes:
        return SERVING

    def shutdown(request: bytes, context: grpc.ServicerContext) -> bytes:
        finished.set()
        return b""

    def stream_stdio(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        # The host reads the real standard output and error, which also have what C libraries print.
        finished.wait()
        yield from ()

    services: dict[str, dict[str, grpc.RpcMethodHandler[Any, Any]]] = {
        "grpc.health.v1.Health": {"Check": grpc.unary_unary_rpc_method_handler(check)},
        "plugin.GRPCController": {"Shutdown": grpc.unary_unary_rpc_method_handler(shutdown)},
        "plugin.GRPCStdio": {"StreamStdio": grpc.unary_stream_rpc_method_handler(stream_stdio)},
    }
    for name, methods in services.items():
        yield grpc.method_handlers_generic_handler(name, methods)


def _exit_with_host(service: Service, socket: str) -> None:
    # Standard input is a pipe that the host holds open for as long as it lives.
    while os.read(0, 1024):
        pass
    with contextlib.suppress(OSError):
        os.remove(socket)
        os.rmdir(os.path.dirname(socket))
    threading.Timer(EXIT_GRACE_SECONDS, os._exit, args=(1,)).start()
    try:
        service.close_plugin()
    finally:
        os._exit(1)
