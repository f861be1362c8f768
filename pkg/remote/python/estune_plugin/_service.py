"""The service of plugin.proto, answered by a Plugin."""

from __future__ import annotations

import dataclasses
import itertools
import json
import threading
import traceback
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from . import plugin_pb2 as pb
from ._plugin import Plugin, Step

CHUNK_SIZE = 1 << 20
KINDS: dict[type, str] = {float: "number", int: "integer", bool: "boolean", str: "text"}


def _explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode()


def _kind(annotation: object) -> str:
    if typing.get_origin(annotation) is typing.Literal:
        return "choice" if all(isinstance(x, str) and x == x.lower() for x in typing.get_args(annotation)) else "any"
    return next((kind for plain, kind in KINDS.items() if annotation in (plain, plain | None)), "any")


def _split_rows(data: bytearray, lengths: list[int]) -> list[memoryview[float]]:
    values = memoryview(data).cast("d")
    return [values[start:end] for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


class Service:
    def __init__(self, build: Callable[[Any], Plugin], settings: type[Any]) -> None:
        self._build = build
        self._settings = settings
        self._plugin: Plugin | None = None
        self._lock = threading.Lock()

    def handler(self) -> grpc.GenericRpcHandler:
        unary, empty = grpc.unary_unary_rpc_method_handler, pb.Empty.FromString

        def encode(message: Any) -> bytes:
            return bytes(message.SerializeToString())

        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": unary(self._describe, empty, encode),
            "Configure": unary(self._configure, pb.Settings.FromString, encode),
            "Steps": grpc.stream_stream_rpc_method_handler(self._steps, pb.StepRequest.FromString, encode),
            "Save": grpc.unary_stream_rpc_method_handler(self._save, empty, encode),
            "Restore": grpc.stream_unary_rpc_method_handler(self._restore, pb.StateChunk.FromString, encode),
            "Close": unary(self._close, empty, encode),
        }
        return grpc.method_handlers_generic_handler("estune.plugin.v1.Plugin", methods)

    def close_plugin(self) -> None:
        with self._lock:
            plugin, self._plugin = self._plugin, None
            if plugin is not None:
                plugin.close()

    @contextmanager
    def _plugin_in_use(self) -> Iterator[Plugin]:
        with self._lock:
            if self._plugin is None:
                raise RuntimeError("the plugin is not configured")
            yield self._plugin

    @staticmethod
    @contextmanager
    def _refusing(context: grpc.ServicerContext, code: grpc.StatusCode) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            context.abort(code, _explain(error))

    def _describe(self, _: pb.Empty, context: grpc.ServicerContext) -> pb.Description:
        types = typing.get_type_hints(self._settings)
        return pb.Description(
            settings=[
                pb.Setting(name=field.name, kind=_kind(types[field.name]), doc=field.metadata.get("doc", ""))
                for field in dataclasses.fields(self._settings)
            ]
        )

    def _configure(self, request: pb.Settings, context: grpc.ServicerContext) -> pb.Spec:
        spec = pb.Spec()
        with self._refusing(context, grpc.StatusCode.INVALID_ARGUMENT):
            self._plugin = self._build(self._settings(**json.loads(request.json)))
            spec.CopyFrom(self._plugin.spec())
            spec.stateful = type(self._plugin).save is not Plugin.save
        return spec

    def _steps(self, requests: Iterator[pb.StepRequest], context: grpc.ServicerContext) -> Iterator[pb.Output]:
        grads, lengths = bytearray(), list[int]()
        for request in requests:
            grads += request.sample_grads
            lengths += request.sample_grad_lengths
            if not request.HasField("input"):
                continue
            out = pb.Output()
            try:
                with self._plugin_in_use() as plugin:
                    plugin.step(Step(request.input, _split_rows(grads, lengths) if lengths else []), out)
            except Exception as error:
                traceback.print_exc()
                out = pb.Output(error=_explain(error))
            grads, lengths = bytearray(), []
            yield out

    def _save(self, _: pb.Empty, context: grpc.ServicerContext) -> Iterator[pb.StateChunk]:
        with self._refusing(context, grpc.StatusCode.ABORTED), self._plugin_in_use() as plugin:
            state = bytes(plugin.save())
        for start in range(0, len(state), CHUNK_SIZE):
            yield pb.StateChunk(data=state[start : start + CHUNK_SIZE])

    def _restore(self, requests: Iterator[pb.StateChunk], context: grpc.ServicerContext) -> pb.Empty:
        chunks = list(requests)
        with self._refusing(context, grpc.StatusCode.ABORTED), self._plugin_in_use() as plugin:
            plugin.restore(chunks[0].version if chunks else 0, b"".join(chunk.data for chunk in chunks))
        return pb.Empty()

    def _close(self, _: pb.Empty, context: grpc.ServicerContext) -> pb.Empty:
        with self._refusing(context, grpc.StatusCode.ABORTED):
            self.close_plugin()
        return pb.Empty()
