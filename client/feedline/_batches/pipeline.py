"""From rows of a frame to the loop's batch: collate, transform, copy to the device."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Literal

import numpy as np

from feedline._batches.device import DevicePrefetcher
from feedline._batches.micro_batches import MicroBatch
from feedline._checks import whole_number
from feedline._wire import MOST_WORKERS
from feedline.errors import FeedlineError, InvalidError

Batch = dict[str, Any]
Flatten = bool | Literal["fixed"]
Transform = Callable[[Batch, "np.random.Generator"], Batch]


class BatchPipeline:
    """Turns a MicroBatch into a batch, ahead of the loop if there is a transform or a device.

    Prefetched steps may be dropped after a change, so working ahead must leave no trace. Each
    batch, with its transform's random generator, depends only on its MicroBatch and the rank, so it
    can be made early, on any thread, discarded or made twice. The training thread calls the
    methods, and `workers` threads run the transform and start the copy.
    """

    def __init__(
        self,
        format: str,
        flatten: Flatten,
        shift: bool,
        transform: Transform | None,
        workers: int,
        device: Any,
    ) -> None:
        if format not in ("torch", "numpy"):
            raise InvalidError(f"format must be 'torch' or 'numpy', not {format!r}.")
        if isinstance(flatten, str) and flatten != "fixed":
            raise InvalidError(f"flatten must be True, False or 'fixed', not {flatten!r}.")
        if not isinstance(shift, bool):
            raise InvalidError(f"shift must be True or False, not {shift!r}.")
        if device is not None and format != "torch":
            raise InvalidError("device needs format='torch'.")
        if transform is not None and not callable(transform):
            raise InvalidError("transform must be a function of a batch and a NumPy generator.")
        self.workers = whole_number("workers", workers, 1, MOST_WORKERS)
        if self.workers > 1 and transform is None:
            raise InvalidError(
                "workers are the threads that run `transform`, and there is none. Remove workers: "
                "the loader prefetches without them."
            )
        self._tensor = _from_numpy() if format == "torch" else None
        self.flatten, self.shift, self._transform = flatten, shift, transform
        self._to_device = None if device is None else DevicePrefetcher(device)
        self.works_ahead = transform is not None or device is not None
        self._ahead: dict[MicroBatch, Future[Callable[[], Batch]]] = {}
        self._threads = ThreadPoolExecutor(self.workers, "feedline-output")

    def collate(self, micro_batch: MicroBatch) -> Batch:
        """Return a batch as tensors or arrays, before any transform."""
        frame, step, rows = micro_batch
        if self.flatten:
            batch = frame.flat_batch(step, rows, shift=self.shift, fixed=self.flatten == "fixed")
        else:
            batch = frame.batch(step, rows, shift=self.shift)
        if self._tensor:
            for name, value in batch.items():
                if isinstance(value, np.ndarray):
                    batch[name] = self._tensor(value)
        return batch

    def work_on(self, wanted: Sequence[MicroBatch], rank: int) -> None:
        """Have the workers prepare these batches, in this order, and drop all others."""
        before = self._ahead
        self._ahead = {
            each: before.pop(each)
            if each in before
            else self._threads.submit(self._prepare_one, each, rank)
            for each in wanted
        }
        for future in before.values():
            future.cancel()

    def wait(self, micro_batch: MicroBatch, seconds: float | None) -> bool:
        """Wait for a batch that is being worked on, and tell whether it is ready or has failed."""
        return bool(wait([self._ahead[micro_batch]], seconds).done)

    def take(self, micro_batch: MicroBatch) -> Batch:
        """Return a batch that was worked on, transformed and on its device, or raise its error."""
        return self._ahead.pop(micro_batch).result()()

    def prepare_alone(self, micro_batch: MicroBatch, rank: int) -> Batch:
        """Return a batch from outside the loop's order, and leave the work ahead as it is."""
        return self._threads.submit(self._prepare_one, micro_batch, rank).result()()

    def close(self) -> None:
        """End the threads, once the transforms that have begun are done."""
        self._ahead = {}
        self._threads.shutdown(cancel_futures=True)

    def _prepare_one(self, micro_batch: MicroBatch, rank: int) -> Callable[[], Batch]:
        batch = self.collate(micro_batch)
        if self._transform and batch:
            seeds = np.random.SeedSequence(
                micro_batch.frame.seed, spawn_key=(rank, micro_batch.rows.start, micro_batch.step)
            )
            try:
                batch = self._transform(batch, np.random.Generator(np.random.PCG64(seeds)))
            except Exception as error:  # StopIteration too, which would pass for the data's end.
                raise FeedlineError(
                    f"transform failed at step {micro_batch.step}: {error!r}{_advice(error)}"
                ) from error
            if batch is None:
                raise InvalidError("transform returned None. Make it return the batch.")
        return self._to_device.start(batch) if self._to_device else lambda: batch


def _advice(error: Exception) -> str:
    """A TypeError from the call itself, and not from inside the transform, is its signature's."""
    if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
        return ". It gets a batch and a NumPy generator: write `def transform(batch, generator)`."
    return ""


def _from_numpy() -> Callable[[Any], Any]:
    try:
        from torch import from_numpy
    except ImportError:
        raise InvalidError("torch is not installed. Install it, or pass format='numpy'.") from None
    convert: Callable[[Any], Any] = from_numpy
    return convert
