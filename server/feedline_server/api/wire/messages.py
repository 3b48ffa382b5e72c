"""Between the proto's messages and the jobs layer's own types."""

from feedline._gather import Region, Slices
from feedline._wire import LONGEST_REASON, MOST_WORKERS, SHAPES, payload_prefix
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.wire.direct import DirectPaths
from feedline_server.errors import Invalid
from feedline_server.jobs.batches.frames import Frame
from feedline_server.jobs.serving.handshake import LeaveRequest, Opened, OpenRequest
from feedline_server.jobs.serving.sender import End, Gather, Padding, Waiting, Warnings
from feedline_server.jobs.state.checkpoints import Position
from feedline_server.jobs.state.run import ReaderProgress
from feedline_server.jobs.state.run_state import JoinRequest
from feedline_server.jobs.state.shape_limits import ShapeLimits
from feedline_server.limits import check_batch_bytes
from feedline_server.order import Epoch
from feedline_server.spec.job import MAX_STEP

Reply = Waiting | Warnings | Opened | End | bytes


def read_open(message: pb.Open) -> OpenRequest:
    """Translate the first message of a stream."""
    start = read_position(message.start) if message.HasField("start") else None
    if len(message.reader) > 64:
        raise Invalid("A reader's id has at most 64 characters.")
    join_request = JoinRequest(
        message.reader,
        message.rank,
        message.world_size,
        start.step if start else None,
        message.generation,
        message.left_generation,
    )
    progress = read_progress(message.progress) if message.HasField("progress") else None
    if progress and not (start and progress.handed <= start.step):
        raise Invalid(
            "A reconnecting reader must start at or past the steps that it has handed out."
        )
    fields = tuple(message.fields.names) if message.HasField("fields") else None
    sources = tuple(message.sources.names) if message.HasField("sources") else None
    return OpenRequest(
        message.job,
        join_request,
        start,
        message.observe,
        fields,
        message.prefetch_bytes,
        progress,
        message.evaluate,
        sources,
        frozenset(message.features),
        _read_limits(message.limits) if SHAPES in message.features else None,
    )


def _read_limits(message: pb.ShapeLimits) -> ShapeLimits:
    if len(message.reason) > LONGEST_REASON:
        raise Invalid(f"The reason in `limits` has at most {LONGEST_REASON} characters.")
    multiple = message.rows_multiple or 1
    return ShapeLimits(multiple, message.batch_size, message.seq_len, message.reason)


def read_leave(message: pb.LeaveRequest) -> LeaveRequest:
    """Translate a reader's last request."""
    progress, position = read_progress(message.progress), read_position(message.position)
    rank = message.rank if message.HasField("rank") else None
    return LeaveRequest(message.job, message.reader, message.generation, progress, position, rank)


def read_position(message: pb.Position) -> Position:
    """Translate a position."""
    return Position(message.step, message.identity, message.history)


def read_progress(message: pb.Progress) -> ReaderProgress:
    """Translate a reader's progress."""
    if not (message.finished <= message.handed <= MAX_STEP and 0 <= message.waited < 1e12):
        raise Invalid("Progress needs finished <= handed, and a time waited that is not negative.")
    if not 0 <= message.busy < 1e12:
        raise Invalid("Progress needs a time busy that is not negative.")
    busy = message.busy if message.HasField("busy") else None
    ahead = min(message.steps_ahead, MOST_WORKERS + 1)
    return ReaderProgress(
        message.finished, message.handed, message.waited, message.skip_labelled, ahead, busy
    )


def write_reply(reply: Reply) -> bytes:
    """Serialize a ReadReply. A frame comes serialized already."""
    if isinstance(reply, bytes):
        return reply
    if isinstance(reply, Waiting):
        return pb.ReadReply(waiting=pb.Waiting(reason=reply.reason)).SerializeToString()
    if isinstance(reply, Warnings):
        return pb.ReadReply(warnings=pb.Warnings(sentences=reply.sentences)).SerializeToString()
    if isinstance(reply, End):
        return pb.ReadReply(end=pb.End(step=reply.step)).SerializeToString()
    opened = pb.Opened(
        step=reply.position.step,
        generation=reply.generation,
        identity=reply.position.identity,
        history=reply.position.history,
        epoch=_epoch(reply.epoch),
        fields=reply.fields,
        batch_sizes=reply.shapes[0].rows,
        shapes=[pb.Shape(step=step, batch_sizes=rows, seq_len=n) for step, rows, n in reply.shapes],
        fixed_epochs=reply.fixed_epochs,
        end=reply.end,
        vocabulary=reply.vocabulary,
        mode=reply.mode,
        sources={
            name: pb.SourceState(share=source.share, epochs=source.epochs)
            for name, source in (reply.sources or {}).items()
        },
    )
    return pb.ReadReply(opened=opened).SerializeToString()


def write_frame(
    frame: Frame, padding: Padding, gather: Gather, direct: DirectPaths | None
) -> tuple[bytes, int]:
    """Serialize a ReadReply with a frame, in one copy from the cache, and tell the frame's size.

    Joined messages parse as one, so the payload need not pass through protobuf.
    """
    header = pb.Frame(
        first_step=frame.steps.start,
        rows=frame.rows.tolist(),
        history=frame.history,
        epoch=_epoch(frame.epoch),
        seed=frame.seed,
        source_names=frame.source_names,
        sources=frame.sources.astype("<u4").tobytes(),
        valid=None if frame.valid is None else frame.valid.tobytes(),
        labelled=None if frame.labelled is None else frame.labelled.tolist(),
        skipped_labelled=frame.skipped_labelled,
    )
    parts: list[Slices] = []
    if grid := frame.grid:
        header.grid.id_bytes, header.grid.pieces = grid.id_bytes, grid.pieces
        header.grid.widths.extend(grid.widths.tolist())
        header.grid.lengths = grid.lengths.tobytes()
        header.grid.masked = grid.mask is not None
        header.grid.capacity, header.grid.pad_id = padding
        parts += [grid.ids, grid.mask] if grid.mask else [grid.ids]
    if frame.columns:
        size = sum(part.size for part in parts)
        header.columns_offset = size + -size % 8
        parts += Slices.whole([Region(memoryview(bytes(-size % 8)))]), frame.columns
    payload = sent = Slices.chain(parts)
    check_batch_bytes((size := payload.size) // len(frame.steps))
    if direct and (split := direct.split(payload)):
        places, sent = split
        header.places.CopyFrom(places)
    after = pb.ReadReply(frame=header).SerializeToString()
    return gather(sent, payload_prefix(sent.size), after), size + len(after)


def _epoch(epoch: Epoch) -> pb.Epoch:
    return pb.Epoch(number=epoch.number, start=epoch.start, length=epoch.known_length or 0)
