"""Copying batches to a device while the one before is being trained on."""

from collections.abc import Callable, Mapping
from typing import Any

from feedline.errors import InvalidError


class DevicePrefetcher:
    """Copies a batch's tensors to a device without making the training loop wait.

    For CUDA the copy goes through pinned memory on a side stream. A BatchPipeline's threads call
    `start`, and the training thread calls its result, which orders its own stream after the copy.
    """

    def __init__(self, device: Any) -> None:
        import torch

        self._torch, self._stream = torch, None
        try:
            self._device = torch.empty(0, device=device).device  # Plain "cuda" gets its index.
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidError(f"device {device!r} cannot be used: {cause}") from None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)

    def start(self, batch: dict[str, Any]) -> Callable[[], dict[str, Any]]:
        """Begin the copy. Call the result on the thread that is to use the batch."""
        torch, device = self._torch, self._device
        if not isinstance(batch, Mapping):
            raise InvalidError("With device=, transform must return a dict.")
        tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
        if self._stream is None:
            moved = {name: tensor.to(device) for name, tensor in tensors.items()}
            return lambda: {**batch, **moved}
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            pinned = {n: t.pin_memory() if t.is_cpu else t for n, t in tensors.items()}
            moved = {n: t.to(device, non_blocking=True) for n, t in pinned.items()}
            copied = self._stream.record_event()

        def claim() -> dict[str, Any]:
            user = torch.cuda.current_stream(device)
            user.wait_event(copied)
            for tensor in moved.values():
                tensor.record_stream(user)  # Or the next copy could reuse memory still being read.
            return {**batch, **moved}

        return claim
