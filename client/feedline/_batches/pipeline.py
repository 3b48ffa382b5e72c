"""From rows of a frame to the loop's batch: collate, transform, copy to the device."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from feedline._batches.device import DevicePrefetcher
from feedline._batches.micro_batches import MicroBatch
from feedline.errors import FeedlineError, InvalidError

Batch = dict[str, Any]
Flatten = bool | Literal["fixed"]
Transform = Callable[[Batch, "np.random.Generator"], Batch]


class BatchPipeline:
    """Turns a MicroBatch into a batch, ahead of the loop if there is a transform or a device.

    Prefetched steps may be dropped after a change, so working ahead must leave no trace. Each
    batch, with its transform's random generator, depends only on its MicroBatch and the rank, so it
    can be made early, discarded or made twice. The training thread calls the methods, and one
    worker thread runs the transform and starts the copy.
    """

    def __init__(
        self, format: str, flatten: Flatten, shift: bool, transform: Transform | None, device: Any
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
        self._tensor = _from_numpy() if format == "torch" else None
        self.flatten, self.shift, self._transform = flatten, shift, transform
        self._to_device = None if device is None else DevicePrefetcher(device)
        self.works_ahead = transform is not None or device is not None
        self._ahead: dict[MicroBatch, Future[Callable[[], Batch]]] = {}
        self._thread = ThreadPoolExecutor(1, "feedline-output")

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

    def prepare(self, micro_batch: MicroBatch, upcoming: Sequence[MicroBatch], rank: int) -> Batch:
        """Return a batch that is transformed and on its device, and start on those after it."""
        ahead = {
            each: self._ahead.pop(each)
            if each in self._ahead
            else self._thread.submit(self._prepare_one, each, rank)
            for each in (micro_batch, *upcoming)
        }
        self._drop_ahead()
        own, self._ahead = ahead.pop(micro_batch), ahead
        return own.result()()

    def close(self) -> None:
        """Stop working ahead."""
        self._drop_ahead()
        self._thread.shutdown(wait=False)

    def _drop_ahead(self) -> None:
        for future in self._ahead.values():
            future.cancel()
        self._ahead = {}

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
                    f"transform failed at step {micro_batch.step}: {error!r}"
                ) from error
            if batch is None:
                raise InvalidError("transform returned None. Make it return the batch.")
        return self._to_device.start(batch) if self._to_device else lambda: batch


def _from_numpy() -> Callable[[Any], Any]:
    try:
        from torch import from_numpy
    except ImportError:
        raise InvalidError("torch is not installed. Install it, or pass format='numpy'.") from None
    convert: Callable[[Any], Any] = from_numpy
    return convert
