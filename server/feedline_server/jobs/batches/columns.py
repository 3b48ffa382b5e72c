"""The Arrow columns of a frame's rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._gather import Gatherer, NotInMemory, Region, Slices, major_faults
from feedline_server.data.cache.maps import region_of
from feedline_server.data.datasets.fetching import fetch_rows
from feedline_server.jobs.batches.blocks import Block
from feedline_server.limits import check_batch_bytes

_LEAST_IN_PLACE = 4096
"""A shorter buffer is copied, which costs less than to say where it is."""
_PROBED_ROWS = 4


class ColumnReader:
    """Reads one stream's rows. Where they are not in memory, it has many fetched at once."""

    def __init__(self) -> None:
        self.was_cold = False
        """Whether the last rows had to wait for the disk."""

    def read(
        self, block: Block, steps: range, names: Sequence[str], in_place: bool, *, may_wait: bool
    ) -> list[pa.RecordBatch]:
        """Return some steps' rows, each `in_place` or as one copy. May raise NotInMemory."""
        faults = major_faults()
        if not (in_place or self.was_cold):
            few = as_stream(row_by_row(block, steps, names, most=_PROBED_ROWS), least=1)
            self.was_cold = Gatherer().is_cold(in_files(few))
        if self.was_cold and not may_wait:
            raise NotInMemory
        if self.was_cold and not in_place:
            sources = block.by_source(steps)
            fetch_rows([each for data, own, _ in sources for each in data.extents(own, names)])
        batches = (row_by_row if in_place else together)(block, steps, names)
        self.was_cold = major_faults() > faults
        return batches


def row_size(block: Block, step: range, names: Sequence[str]) -> int:
    """Return the bytes in a row of one step, from a few of each source. Refuses a huge batch."""
    size = rows = 0
    for data, samples, _ in block.by_source(step):
        few = data.each(samples[:16], names)
        size += sum(row.nbytes for row in few) * len(samples) // len(few)
        rows += len(samples)
    check_batch_bytes(size)
    return size // rows


def together(block: Block, steps: range, names: Sequence[str]) -> list[pa.RecordBatch]:
    """Return a copy of some steps' rows, as one batch."""
    parts = list(block.by_source(steps))
    taken = [data.take(samples, names) for data, samples, _ in parts]
    if len(taken) == 1:
        return taken
    order = np.argsort(np.concatenate([places for _, _, places in parts]))
    return [pa.concat_batches(taken).take(order)]


def row_by_row(
    block: Block, steps: range, names: Sequence[str], most: int | None = None
) -> list[pa.RecordBatch]:
    """Return each row of some steps where it is, or only so many of them."""
    rows: dict[int, pa.RecordBatch] = {}
    for data, samples, places in block.by_source(steps):
        own = slice(None) if most is None else slice(0, int(np.searchsorted(places, most)))
        if len(samples[own]):
            rows.update(zip(places[own].tolist(), data.each(samples[own], names), strict=True))
    return [rows[place] for place in range(len(rows))]


def as_stream(batches: Sequence[pa.RecordBatch], least: int = _LEAST_IN_PLACE) -> Slices:
    """Return some batches as an IPC stream. Buffers of at `least` a size stay where they are."""
    with pa.ipc.new_stream(written := _Written(), batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    regions, small = list[Region](), list[Any]()
    for each in written:
        if isinstance(each, pa.Buffer) and each.size >= least:
            regions += Region(memoryview(b"".join(small))), region_of(each)
            small.clear()
        else:
            small.append(each)
    return Slices.whole([*regions, Region(memoryview(b"".join(small)))])


def in_files(stream: Slices) -> Slices:
    """Return those parts of a stream that lie in files."""
    return Slices.whole([region for region in stream.regions if region.file])


class _Written(list[Any]):
    """A file that keeps what is written to it. Arrow hands over its buffers without a copy."""

    write, closed = list.append, False
