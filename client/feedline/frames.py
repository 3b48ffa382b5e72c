"""A frame as the reader holds it: some steps, from which batches are cut on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import grid
from feedline.v1 import feedline_pb2 as pb


@dataclass(frozen=True)
class BatchInfo:
    """What a batch does not say of itself, being model inputs only."""

    step: int
    sources: list[str]
    """The source of each row."""
    valid: NDArray[np.bool_]
    """False for the rows that only fill the last step of an evaluation."""
    tokens: int | None
    """The labelled tokens of the whole step, over all ranks. None in mode `rows`."""


class Frame:
    """One rank's rows of the steps from `start` to before `stop`."""

    def __init__(
        self, header: pb.Frame, payload: memoryview, fields: Sequence[str], names: Sequence[str]
    ) -> None:
        self.rows = list(header.rows)
        self.start, self.stop = header.first_step, header.first_step + len(self.rows)
        self.history, self.epoch = header.history, header.epoch
        self.source_names = list(header.source_names) or names
        self._header, self._first_rows = header, [0, *accumulate(self.rows)]
        makers: dict[str, Callable[[int, range], Any]] = {}
        if header.HasField("grid"):
            tokens = grid.Grid(header.grid, self.rows, payload, header.valid)
            makers |= {name: getattr(tokens, name) for name in grid.FIELDS}
        if not makers.keys() >= set(fields):
            from feedline.columns import read_columns  # Token jobs need not pay for Arrow.

            for name, slicer in read_columns(payload[header.columns_offset :]).items():
                makers[name] = partial(_cut, slicer, self._first_rows)
        self._makers = [(name, makers[name]) for name in fields]

    def batch(self, step: int, rows: range) -> dict[str, Any]:
        """Return some rows of a step, in arrays and lists of their own."""
        return {name: make(step - self.start, rows) for name, make in self._makers}

    def info(self, step: int, rows: range) -> BatchInfo:
        """Describe some rows of a step."""
        header, index = self._header, step - self.start
        own = slice(self._first_rows[index] + rows.start, self._first_rows[index] + rows.stop)
        sources = np.frombuffer(header.sources, "<u4")[own]
        return BatchInfo(
            step,
            sources=[self.source_names[source] for source in sources.tolist()],
            valid=np.frombuffer(header.valid[own] or b"\1" * len(rows), bool).copy(),
            tokens=header.labelled[index] if header.labelled else None,
        )


def _cut(slicer: Callable[[int, int], Any], first_rows: list[int], step: int, rows: range) -> Any:
    return slicer(first_rows[step] + rows.start, first_rows[step] + rows.stop)
