"""The gRPC service."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc

from feedline.v1 import feedline_pb2 as pb
from feedline.wire import SERVICE
from feedline_server.api import wire
from feedline_server.jobs import errors
from feedline_server.jobs.feed import Waiting
from feedline_server.jobs.replica import Replica
from feedline_server.jobs.runs import Report
from feedline_server.jobs.spec import ChangeSpec, parse
from feedline_server.jobs.trainer_changes import Call

Context = grpc.aio.ServicerContext[Any, Any]

OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second server would share the port in silence.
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
    errors.Denied: grpc.StatusCode.PERMISSION_DENIED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_LONGEST_DETAIL = 2000
"""In bytes. A status travels in a header, which is small, and escapes may triple it."""


class FeedService:
    """See `Feed` in the proto."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def handler(self) -> grpc.GenericRpcHandler:
        """Return the methods. They return bytes, so that frames are serialized only once."""
        methods: dict[str, Any] = {
            "Read": grpc.stream_stream_rpc_method_handler(self._read, pb.ReadRequest.FromString),
            "Describe": grpc.unary_stream_rpc_method_handler(self._describe, pb.Open.FromString),
            "Leave": grpc.unary_unary_rpc_method_handler(self._leave, pb.LeaveRequest.FromString),
            "Change": grpc.unary_stream_rpc_method_handler(
                self._change, pb.ChangeRequest.FromString
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _read(self, requests: AsyncIterator[pb.ReadRequest], context: Context) -> None:
        async with _refusing(context):
            first = await anext(requests, None)
            if first is None or not first.HasField("open"):
                raise errors.Invalid("A stream must begin with an Open.")
            request = wire.read_open(first.open)
            reading = self._replica.read(request, _reports(requests), wire.write_frame)
            async with aclosing(reading) as replies:
                async for reply in replies:
                    await context.write(wire.write_reply(reply))
                    del reply  # Or an idle stream would keep its last frame.

    async def _describe(self, request: pb.Open, context: Context) -> None:
        async with _refusing(context):
            async for reply in self._replica.describe(wire.read_open(request)):
                await context.write(wire.write_reply(reply))

    async def _leave(self, request: pb.LeaveRequest, context: Context) -> bytes:
        async with _refusing(context):
            report, position = (
                wire.read_progress(request.progress),
                wire.read_position(request.position),
            )
            await self._replica.leave(
                request.job, request.reader, request.generation, report, position
            )
        return pb.LeaveReply().SerializeToString()

    async def _change(self, request: pb.ChangeRequest, context: Context) -> None:
        async with _refusing(context):
            try:
                spec = parse(ChangeSpec, json.loads(request.change))
            except (ValueError, RecursionError):
                raise errors.Invalid("The change is not valid JSON.") from None
            position = wire.read_position(request.position)
            call = Call(request.reader, request.generation, position, request.call, spec)
            async for reply in self._replica.change(request.job, call):
                if isinstance(reply, Waiting):
                    message = pb.ChangeReply(waiting=pb.Waiting(reason=reply.reason))
                else:
                    message = pb.ChangeReply(answer=reply.model_dump_json())
                await context.write(message.SerializeToString())


async def _reports(requests: AsyncIterator[pb.ReadRequest]) -> AsyncIterator[Report]:
    async for request in requests:
        yield wire.read_progress(request.progress)


@asynccontextmanager
async def _refusing(context: Context) -> AsyncIterator[None]:
    """End the call with the status that a refusal stands for."""
    try:
        yield
    except errors.EXPECTED as error:
        refusal = errors.as_refusal(error)
        code = next(code for kind, code in _CODES.items() if isinstance(refusal, kind))
        detail = str(refusal).encode(errors="replace")[:_LONGEST_DETAIL].decode(errors="ignore")
        await context.abort(code, detail)
