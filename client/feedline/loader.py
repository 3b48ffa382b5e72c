"""The iterator that a training loop reads."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any, Literal

from feedline import _checkpoint, _checks
from feedline._batches.micro_batches import MicroBatch, PendingStep, split_step
from feedline._batches.pipeline import Batch, BatchPipeline, Flatten, Transform
from feedline._credentials import Tls
from feedline._distributed.mesh import MeshCoordinates
from feedline._distributed.rank import find_rank
from feedline._rpc.channel import FailoverChannel
from feedline._rpc.direct import Direct, direct_request
from feedline._rpc.request import MOST_ROWS, open_request, position_at, shape_limits
from feedline._rpc.session import LEAVE_TIMEOUT, Session
from feedline._wire import to_json
from feedline.errors import FeedlineError, InvalidError, NoLengthError
from feedline.frames import BatchInfo
from feedline.outlook import Outlook
from feedline.v1 import feedline_pb2 as pb

_PREFETCH_BYTES = 16 << 20
_ARRIVAL_POLL = 0.01
"""Seconds between two looks for steps that idle workers could start on."""

_Json = dict[str, Any]
_ChangeHook = Callable[[_Json, Callable[[_Json], _Json]], Any]


class Loader:
    """One rank's batches of a job. It connects when it is first used.

    A background thread prefetches, but only the steps yielded count: `state_dict()` resumes at
    exactly the next batch, at any world size. A batch is a dict of the rank's rows, with token
    fields as int64 [rows, sequence length]. Use a loader from one thread, and not in a DataLoader.

    Args:
        address: The server's `host:port`, or several replicas' with commas.
        job: The job's name.
        rank: With `world_size`, the data-parallel position. The default is torch.distributed's,
            then RANK and WORLD_SIZE, then 0 of 1. Processes with one rank get the same batches.
        start_step: Where to start. The default is the job's cursor.
        observe: Read beside a training run, and move nothing.
        format: Whether numbers come as `torch` tensors or `numpy` arrays.
        fields: The keys wanted. With none, empty batches come in lockstep with the other ranks.
        micro_batches: Yield each step's slice in this many parts, for gradient accumulation.
        flatten: Join a batch's tokens into one row, with `cu_seq_lens` for flash attention.
            With `fixed`, padding stays as segments of its own, so the row's length never varies.
        shift: Make `labels[t]` the token after `input_ids[t]`, for a loss that does not shift.
        transform: A function of a batch and a NumPy generator that is seeded by step and rank.
        workers: How many threads run `transform`, each on a batch. Any number gives the same ones.
        device: Where to copy the tensors. The copy and the transform run ahead of the loop.
        split: With `eval`, each iteration gives every held-out sample once, and moves nothing.
        sources: The sources to evaluate on. The default is all the job's initial ones.
        token: The server's token. The default is FEEDLINE_TOKEN, then FEEDLINE_READER_TOKEN.
        tls: True, or the path of the certificate to trust. The default is FEEDLINE_TLS.
        timeout: The seconds without progress after which it raises.
    """

    def __init__(
        self,
        address: str,
        job: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        start_step: int | None = None,
        observe: bool = False,
        format: Literal["torch", "numpy"] = "torch",
        fields: Sequence[str] | None = None,
        micro_batches: int = 1,
        flatten: Flatten = False,
        shift: bool = False,
        transform: Transform | None = None,
        workers: int = 1,
        device: Any = None,
        split: Literal["train", "eval"] = "train",
        sources: Sequence[str] | None = None,
        token: str | None = None,
        tls: Tls = None,
        timeout: float = 300,
        direct: Direct = None,
    ) -> None:
        self._request = open_request(job, split, start_step, observe, fields, sources)
        self._request.prefetch_bytes, self.split = _PREFETCH_BYTES, split
        if (offer := direct_request(direct)) is not None:
            self._request.direct.CopyFrom(offer)
        _checks.check_shift(shift, self._request)
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._channel, self._timeout = FailoverChannel(address, token, tls), min(timeout, 1e8)
        self._given_rank = rank, world_size
        if None not in self._given_rank:
            find_rank(rank, world_size)
        self._pipeline = BatchPipeline(format, flatten, shift, transform, workers, device)
        self._pending, self._limits = PendingStep(), pb.ShapeLimits(rows_multiple=1)
        self._last: MicroBatch | None = None
        self._group: Any = None
        self._closed = self._positioned = False
        self._change_hook: _ChangeHook = lambda change, send: send(change)
        self.micro_batches = micro_batches

    @classmethod
    def from_mesh(
        cls,
        address: str,
        job: str,
        mesh: Any,
        *,
        data_dims: Sequence[str] | None = None,
        pipeline_dim: str | None = None,
        inner_fields: Sequence[str] | None = None,
        broadcast: bool = False,
        **options: Any,
    ) -> "Loader":
        """Return the loader for this process's place in a torch DeviceMesh.

        Tensor and context parallel peers get the same batches, and with `broadcast` one of
        them reads for all. Inner pipeline stages get only `inner_fields`, such as `position_ids`.
        """
        if given := options.keys() & {"rank", "world_size"}:
            raise InvalidError(f"The mesh gives the {given.pop()}. Leave it out.")
        coordinates = MeshCoordinates.of(mesh, data_dims, pipeline_dim)
        options["fields"] = coordinates.fields(options.get("fields"), inner_fields)
        if coordinates.is_inner_stage and "labels" not in options["fields"]:
            options.pop("shift", None)
        loader = cls(
            address, job, rank=coordinates.rank, world_size=coordinates.world_size, **options
        )
        if broadcast:
            loader._group = coordinates.peer_group()
        return loader

    @cached_property
    def _session(self) -> Session:
        # Not before it is needed: torch.distributed may start after the loader is made.
        return self._new_session()

    def _new_session(self) -> Session:
        _checks.check_not_in_a_worker()
        self._request.rank, self._request.world_size = find_rank(*self._given_rank)
        if self._group is None:
            return Session(self._channel, self._request, self._timeout)
        from feedline._distributed.broadcast import BroadcastSession

        return BroadcastSession(self._channel, self._request, self._timeout, self._group)

    @property
    def rank(self) -> int:
        """The data-parallel rank."""
        return self._session.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._session.world_size

    @property
    def micro_batches(self) -> int:
        """The parts in which each step's slice is yielded. It can be set between steps."""
        return self._micro_batches

    @micro_batches.setter
    def micro_batches(self, parts: int) -> None:
        self._pending.check_empty("Setting micro_batches")
        self._micro_batches = _checks.whole_number("micro_batches", parts, least=1)
        self._limits_stated = False

    def limit_shapes(
        self,
        *,
        rows_multiple: int = 1,
        batch_size: int | None = None,
        seq_len: int | None = None,
        reason: str = "Its training loop has fixed that with limit_shapes().",
    ) -> None:
        """Say which shapes the loop can take, so that any other is refused beforehand.

        This rank's rows must be a multiple of `rows_multiple`. `batch_size`, over all ranks, and
        `seq_len` fix those, and the refusal gives `reason`. Each call replaces the last.
        """
        self._limits = shape_limits(rows_multiple, batch_size, seq_len, reason)
        self._limits_stated = False

    @property
    def step(self) -> int:
        """The next step to be yielded, or the one whose micro-batches are being yielded."""
        return self._pending[0].step if self._pending else self._session.step

    @property
    def last(self) -> BatchInfo | None:
        """About the batch last yielded."""
        if self._last is None:
            return None
        frame, step, rows = self._last
        self._session.ensure_total(frame, step)
        return frame.info(step, rows)

    @property
    def waited(self) -> float:
        """The seconds that the loop has spent waiting for the server and for the transform."""
        return self._session.waited

    def outlook(self) -> Outlook:
        """Ask the server about the job at the next step. This joins no run."""
        return Outlook.of(self._session.describe())

    def peek(self) -> Batch:
        """Return the job's first batch, with the rows of all ranks. This joins no run."""
        self._check_open()
        [whole] = split_step(self._session.first_frame(), 0, 1)
        return self._pipeline.prepare_alone(whole, 0)

    def __iter__(self) -> "Loader":
        if self.split == "eval":
            self.seek(0)
        return self

    def __next__(self) -> Batch:
        pending, pipeline = self._pending, self._pipeline
        if not pending:
            self._check_open()
            if not self._positioned:
                _checks.check_lightning_resume(lambda: self.step * self._micro_batches)
                self._positioned = True
            self._state_limits()
            if (taken := self._session.take()) is None:
                raise StopIteration
            pending += split_step(*taken, self._micro_batches)
        batch = self._prepare_next() if pipeline.works_ahead else pipeline.collate(pending[0])
        self._last = pending.popleft()
        return batch

    def epoch(self) -> Iterator[Batch]:
        """Yield the batches up to the end of the current epoch."""
        Loader.__iter__(self)  # An evaluation starts over.
        while (batch := next(self, None)) is not None:
            assert self._last is not None
            (frame, step, _), whole = self._last, not self._pending
            yield batch
            # A change at the next step may have cut the epoch short, which only its frame tells.
            if whole and (frame.begins_epoch(step + 1) or self._session.begins_epoch()):
                return

    def __len__(self) -> int:
        """Return the number of batches in an epoch, or in the evaluation."""
        if (steps := self.outlook().steps_per_epoch) is None:
            raise NoLengthError(
                "The job streams a source, so the length of an epoch is unknown. "
                "Give the job a `steps_per_epoch`."
            )
        return steps * self._micro_batches

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch yielded. It is the same on every rank."""
        self._pending.check_empty("state_dict()")
        position = self._session.position()
        return _checkpoint.write_state(position, self._session.calls(position.step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, at any world size. One of a job that differs is refused."""
        position, calls = _checkpoint.read_state(state)
        self._session.describe(position)
        self._move(position, calls)

    def seek(self, step: int) -> None:
        """Go on from any step."""
        self._move(position_at("step", step))

    def change(
        self,
        weights: Mapping[str, float] | None = None,
        sources: Mapping[str, Mapping[str, Any] | None] | None = None,
        **change: Any,
    ) -> dict[str, Any]:
        """Change the job from the next step on. Every process must call it at the same step.

        It takes the keys of `POST /v1/jobs/{job}/changes` but `step`, such as `batch_size`,
        `append` and `exclude`, waits while new data is prepared, and returns that route's answer.
        With `partial=True`, sources that `weights` does not name keep their weight.
        """
        change = {"weights": weights, "sources": sources or {}, **change}
        answer: dict[str, Any] = self._change_hook(change, self._send_change)
        return answer

    @contextmanager
    def intercept_changes(self, hook: _ChangeHook) -> Iterator[None]:
        """Within the block, have `change()` return `hook(change, send)`.

        `change` is a dict of the call's arguments, and `send(change)` makes the change. A framework
        uses this to refuse or skip changes that a resumed run would not repeat.
        """
        previous, self._change_hook = self._change_hook, hook
        try:
            yield
        finally:
            self._change_hook = previous

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leave the run at the end of the block, as `with loader` does, but stay open.

        The last step counts as trained on, unless the block raises or ends between micro-batches.
        """
        try:
            yield
        except BaseException:
            with suppress(FeedlineError):
                self._session.leave(finished=False, timeout=LEAVE_TIMEOUT)
            raise
        self._session.leave(finished=not self._pending)

    def epochs_done(self, default_length: int) -> float:
        """Return the job's epochs up to the end of the step last yielded. It needs no network.

        An epoch of unknown length counts as `default_length` steps.
        """
        if self._last is None:
            raise InvalidError("epochs_done() needs a batch. Call it after the first one.")
        frame, step, _ = self._last
        length = frame.epoch.length or default_length
        return frame.epoch.number + (step + 1 - frame.epoch.start) / length

    def close(self) -> None:
        """Count the last batch as trained on, and return once the server has stored that."""
        self._close(finished=not self._pending)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        with suppress(FeedlineError):
            self._close(finished=False, timeout=LEAVE_TIMEOUT)

    def _prepare_next(self) -> Batch:
        """Wait for the next batch's transform, and keep the workers busy with those after it."""
        session, pipeline, parts = self._session, self._pipeline, self._micro_batches
        steps = math.ceil((pipeline.workers + 1) / parts)
        session.keep_ahead(steps)
        with session.waiting():
            while True:
                wanted, arrived = list(self._pending), session.upcoming(steps)
                for frame, step in arrived:
                    wanted += split_step(frame, step, parts)
                pipeline.work_on(wanted, self.rank)
                if pipeline.wait(wanted[0], None if len(arrived) == steps else _ARRIVAL_POLL):
                    return pipeline.take(wanted[0])

    def _send_change(self, change: _Json) -> _Json:
        self._check_open()
        self._pending.check_empty("change()")
        if not isinstance(partial := change.get("partial", False), bool):
            raise InvalidError(f"partial must be True or False, not {partial!r}.")
        self._state_limits()
        keys = {key: value for key, value in change.items() if key != "partial"}
        return self._session.change(to_json(keys), partial=partial)

    def _close(self, *, finished: bool, timeout: float | None = None) -> None:
        self._closed = True
        self._pending.clear()
        with closing(self._pipeline):
            if "_session" in vars(self):
                self._session.leave(finished=finished, timeout=timeout)

    def _state_limits(self) -> None:
        """Tell the server which shapes the loop can take, unless it knows."""
        if self._limits_stated:
            return
        limits = pb.ShapeLimits.FromString(self._limits.SerializeToString())
        if self._micro_batches > 1:
            self.outlook().check_divides(self.world_size, self._micro_batches)
            limits.rows_multiple = min(
                math.lcm(limits.rows_multiple, self._micro_batches), MOST_ROWS
            )
        self._session.set_limits(limits)
        self._limits_stated = True

    def _move(self, position: pb.Position, calls: int = 0) -> None:
        self._session.move(position, calls)
        self._positioned = True
        self._pending.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidError("This Loader is closed. Make a new one.")

    def __getitem__(self, index: object) -> Any:
        # A DataLoader takes whatever has a length for a dataset, and asks it for items.
        raise InvalidError(_checks.IN_A_WORKER)

    def __reduce__(self) -> Any:
        raise InvalidError(_checks.IN_A_WORKER)
