"""The iterator that a training loop reads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from feedline import checkpoint, placement
from feedline.errors import FeedlineError, InvalidError
from feedline.frames import BatchInfo, Frame
from feedline.link import Link
from feedline.output import Batch, converter
from feedline.reader import Reader
from feedline.v1 import feedline_pb2 as pb
from feedline.wire import to_json

_PREFETCH_BYTES = 16 << 20
_FAREWELL_SECONDS = 2.0


class Loader:
    """One rank's batches of a job. It connects when it is first used.

    Args:
        address: The server's `host:port`, or several replicas' with commas.
        job: The job's name.
        rank: With `world_size`, the data-parallel position. The default is torch.distributed's,
            then RANK and WORLD_SIZE, then 0 of 1. Processes with one rank get the same batches.
        start_step: Where to start. The default is the job's cursor.
        observe: Read beside a training run, and move nothing.
        format: Whether numbers come as `torch` tensors or `numpy` arrays.
        fields: The keys wanted. With none, empty batches come in lockstep with the other ranks.
        split: With `eval`, each iteration gives every held-out sample once, and moves nothing.
        sources: The sources to evaluate on. The default is all the job's initial ones.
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
        split: Literal["train", "eval"] = "train",
        sources: Sequence[str] | None = None,
        timeout: float = 300,
    ) -> None:
        if not isinstance(job, str):
            raise InvalidError(f"job must be the name of a job on the server, not {job!r}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._link, self._timeout = Link(address), min(timeout, 1e8)
        self._given_rank = rank, world_size
        if None not in self._given_rank:
            placement.find_rank(rank, world_size)
        if split not in ("train", "eval"):
            raise InvalidError(f"split must be 'train' or 'eval', not {split!r}.")
        self.split = split
        if split == "eval" and start_step is not None:
            raise InvalidError("An evaluation always starts at its beginning. Remove start_step.")
        if split == "train" and sources is not None:
            raise InvalidError("sources picks what to evaluate on. Pass split='eval' with it.")
        self._request = pb.Open(
            job=job,
            observe=bool(observe) or split == "eval",
            evaluate=split == "eval",
            sources=_names("sources", sources),
            fields=_names("fields", fields),
            prefetch_bytes=_PREFETCH_BYTES,
        )
        if start_step is not None:
            self._request.start.CopyFrom(_at("start_step", start_step))
        self._convert = converter(format)
        self._last: tuple[Frame, int, range] | None = None
        self._closed = False

    @cached_property
    def _reader(self) -> Reader:
        # Not before it is needed: torch.distributed may start after the loader is made.
        placement.check_not_in_a_worker()
        self._request.rank, self._request.world_size = placement.find_rank(*self._given_rank)
        return Reader(self._link, self._request, self._timeout)

    @property
    def step(self) -> int:
        """The next step to be yielded."""
        return self._reader.step

    @property
    def last(self) -> BatchInfo | None:
        """About the batch last yielded."""
        return self._last and self._last[0].info(*self._last[1:])

    def __iter__(self) -> "Loader":
        if self.split == "eval":
            self.seek(0)
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise InvalidError("This Loader is closed. Make a new one.")
        taken = self._reader.take()
        if taken is None:
            raise StopIteration
        frame, step = taken
        rows = range(frame.rows[step - frame.start])
        self._last = frame, step, rows
        return self._convert(frame.batch(step, rows))

    def epoch(self) -> Iterator[Batch]:
        """Yield the batches up to the end of the current epoch."""
        for batch in self:
            assert self._last is not None
            frame, step, _ = self._last
            yield batch
            if (step + 1 - frame.epoch.start) % frame.epoch.length == 0:
                return
            # A change to a length that the epoch already has ends it, as only the next step tells.
            upcoming = self._reader.peek()
            if upcoming and upcoming.epoch.start == step + 1:
                return

    def __len__(self) -> int:
        """Return the number of batches in an epoch, or in the evaluation."""
        return self._reader.describe().epoch.length

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch yielded. It is the same on every rank."""
        position = self._reader.position()
        return checkpoint.write_state(position, self._reader.calls(position.step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, at any world size. One of a job that differs is refused."""
        position, calls = checkpoint.read_state(state)
        self._reader.describe(position)
        self._reader.move(position, calls)

    def seek(self, step: int) -> None:
        """Go on from any step."""
        self._reader.move(_at("step", step))

    def change(
        self,
        weights: Mapping[str, float] | None = None,
        sources: Mapping[str, Mapping[str, Any] | None] | None = None,
        **change: Any,
    ) -> dict[str, Any]:
        """Change the job from the next step on. Every process must call it at the same step.

        It takes the keys of `POST /v1/jobs/{job}/changes` but `step`, waits while new data is
        prepared, and returns that route's answer.
        """
        if self._closed:
            raise InvalidError("This Loader is closed. Make a new one.")
        return self._reader.change(
            to_json({"weights": weights, "sources": sources or {}, **change})
        )

    def close(self) -> None:
        """Count the last batch as trained on, and return once the server has stored that."""
        self._close(finished=True)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        with suppress(FeedlineError):
            self._close(finished=False, timeout=_FAREWELL_SECONDS)

    def _close(self, *, finished: bool, timeout: float | None = None) -> None:
        self._closed = True
        if "_reader" in vars(self):
            self._reader.leave(finished=finished, timeout=timeout)

    def __reduce__(self) -> Any:
        raise InvalidError(placement.IN_A_WORKER)


def _names(argument: str, given: object) -> pb.Names | None:
    if given is None:
        return None
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = list(given)
        if all(isinstance(name, str) for name in names):
            return pb.Names(names=names)
    raise InvalidError(f"{argument} must be a list of names, not {given!r}.")


def _at(name: str, step: int) -> pb.Position:
    return pb.Position(step=placement.whole_number(name, step))
