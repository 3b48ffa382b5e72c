"""The gRPC service."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from feedline._wire import SERVICE
from feedline.v1 import feedline_pb2 as pb
from feedline_server import errors
from feedline_server.api.auth import Tokens
from feedline_server.api.process_limits import ProcessLimits
from feedline_server.api.wire import messages
from feedline_server.api.wire.direct import DirectPaths
from feedline_server.jobs.changes.trainer import Call
from feedline_server.jobs.serving.sender import Waiting
from feedline_server.jobs.serving.service import ReaderService
from feedline_server.jobs.state.run import ReaderProgress
from feedline_server.limits import MAX_REQUEST, check_json
from feedline_server.spec.base import parse
from feedline_server.spec.job import ChangeSpec

Context = grpc.aio.ServicerContext[Any, Any]

OPTIONS = [
    # A launch arrives all at once, and gRPC begins to cancel calls when 1,000 wait for their turn.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    ("grpc.so_reuseport", 0),  # Or a second server would share the port in silence.
    ("grpc.max_receive_message_length", MAX_REQUEST),
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
]

_CODES = {
    errors.Stale: grpc.StatusCode.ABORTED,
    errors.Conflict: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Invalid: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Denied: grpc.StatusCode.PERMISSION_DENIED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_LONGEST_DETAIL = 2000
"""In bytes. A status travels in a header, which is small, and escapes may triple it."""


class FeedService:
    """See `Feed` in the proto."""

    def __init__(self, service: ReaderService, tokens: Tokens, limits: ProcessLimits) -> None:
        self._service, self._tokens, self._limits = service, tokens, limits

    def handler(self) -> grpc.GenericRpcHandler:
        """Return the methods.

        They take bytes, so that nothing is parsed before the token is checked, and return bytes,
        so that frames are serialized only once.
        """
        methods: dict[str, Any] = {
            "Read": grpc.stream_stream_rpc_method_handler(self._read),
            "Describe": grpc.unary_stream_rpc_method_handler(self._describe),
            "GetLoad": grpc.unary_unary_rpc_method_handler(self._get_load),
            "Leave": grpc.unary_unary_rpc_method_handler(self._leave),
            "Change": grpc.unary_stream_rpc_method_handler(self._change),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _read(self, requests: AsyncIterator[bytes], context: Context) -> None:
        async with self._guarded(context):
            first = pb.ReadRequest.FromString(await anext(requests, b""))
            if not first.HasField("open"):
                raise errors.Invalid("A stream must begin with an Open.")
            request = messages.read_open(first.open)
            self._limits.admit(self._service.readers)
            with self._service.admit(request):
                direct = DirectPaths.of(first.open, self._service.cache.root)
                encode = partial(messages.write_frame, direct=direct)
                reading = self._service.read(request, _progress_of(requests), encode)
                async with aclosing(reading) as replies:
                    await _write_each(context, replies)

    async def _describe(self, data: bytes, context: Context) -> None:
        async with self._guarded(context):
            async for reply in self._service.describe(messages.read_open(pb.Open.FromString(data))):
                await context.write(messages.write_reply(reply))

    async def _get_load(self, data: bytes, context: Context) -> bytes:
        async with self._guarded(context):
            await self._service.check_could_serve(messages.read_open(pb.Open.FromString(data)))
        readers = self._service.readers
        is_full = self._service.is_full or not self._limits.has_room(readers)
        return pb.Load(readers=readers, full=is_full).SerializeToString()

    async def _leave(self, data: bytes, context: Context) -> bytes:
        async with self._guarded(context):
            warnings = await self._service.leave(
                messages.read_leave(pb.LeaveRequest.FromString(data))
            )
        return pb.LeaveReply(warnings=pb.Warnings(sentences=warnings)).SerializeToString()

    async def _change(self, data: bytes, context: Context) -> None:
        async with self._guarded(context, changes=True):
            request = pb.ChangeRequest.FromString(data)
            spec = await asyncio.to_thread(_read_change, request.change)
            position = messages.read_position(request.position)
            call = Call(
                request.reader, request.generation, position, request.call, spec, request.partial
            )
            async for reply in self._service.change(request.job, call):
                if isinstance(reply, Waiting):
                    message = pb.ChangeReply(waiting=pb.Waiting(reason=reply.reason))
                else:
                    message = pb.ChangeReply(answer=reply.model_dump_json())
                await context.write(message.SerializeToString())

    @asynccontextmanager
    async def _guarded(self, context: Context, *, changes: bool = False) -> AsyncIterator[None]:
        """Check the token, and end the call with the status that an error stands for."""
        try:
            headers: dict[str, Any] = dict(context.invocation_metadata() or ())
            self._tokens.check(headers.get("authorization"), changes=changes)
            yield
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is malformed.")
        except Exception as cause:
            error = self._limits.explain(cause) or cause
            if not isinstance(error, errors.ServerError):
                raise
            error = errors.as_request_error(error)
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            detail = str(error).encode(errors="replace")[:_LONGEST_DETAIL]
            await context.abort(code, detail.decode(errors="ignore"))


async def _write_each(context: Context, replies: AsyncIterator[messages.Reply]) -> None:
    """Have the next reply made while one is on its way, so that disk and network work at once."""
    writing = asyncio.ensure_future(asyncio.sleep(0))
    try:
        async for reply in replies:
            await writing
            writing = asyncio.ensure_future(context.write(messages.write_reply(reply)))
            del reply  # Or an idle stream would keep its last frame.
    finally:
        await asyncio.gather(writing, return_exceptions=True)


def _read_change(text: str) -> ChangeSpec:
    check_json(text.encode())
    try:
        return parse(ChangeSpec, json.loads(text))
    except ValueError:
        raise errors.Invalid("The change is not valid JSON.") from None


async def _progress_of(requests: AsyncIterator[bytes]) -> AsyncIterator[ReaderProgress]:
    with suppress(DecodeError):  # A reader that talks nonsense earns no more credit.
        async for data in requests:
            yield messages.read_progress(pb.ReadRequest.FromString(data).progress)
