"""What is done to a batch of NumPy arrays before the loop gets it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import InvalidError

Batch = dict[str, Any]


def converter(format: str) -> Callable[[Batch], Batch]:
    """Return the function that puts a batch into a format, in place."""
    if format == "numpy":
        return lambda batch: batch
    if format != "torch":
        raise InvalidError(f"format must be 'torch' or 'numpy', not {format!r}.")
    try:
        from torch import from_numpy
    except ImportError:
        raise InvalidError("torch is not installed. Install it, or pass format='numpy'.") from None

    def to_torch(batch: Batch) -> Batch:
        for name, value in batch.items():
            if isinstance(value, np.ndarray):
                batch[name] = from_numpy(value)
        return batch

    return to_torch
