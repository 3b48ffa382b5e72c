"""The Arrow columns of a frame's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._gather import Gatherer, NotInMemory, Region, Slices, major_faults
from feedline_server.data import RowDataset
from feedline_server.data.cache.maps import region_of
from feedline_server.data.datasets.fetching import fetch_rows
from feedline_server.jobs.batches.blocks import Block
from feedline_server.limits import check_batch_bytes
from feedline_server.util.arrays import bounds_of

_LEAST_IN_PLACE = 4096
"""A shorter buffer is copied, which costs less than to say where it is."""
_PROBED_ROWS = 4


class ColumnReader:
    """Reads one stream's rows. Where they are not in memory, it has many fetched at once."""

    def __init__(self) -> None:
        self.was_cold = False
        """Whether the last rows had to wait for the disk."""

    def read(
        self, block: Block, steps: range, names: Sequence[str], *, may_wait: bool
    ) -> list[pa.RecordBatch]:
        """Return a copy of some steps' rows. May raise NotInMemory."""
        with self._watching(may_wait=may_wait):
            if not self.was_cold:
                few = as_stream(row_by_row(block, steps, names, most=_PROBED_ROWS), least=1)
                self.was_cold = Gatherer().is_cold(in_files(few))
            if self.was_cold and not may_wait:
                raise NotInMemory
            if self.was_cold:
                sources = block.by_source(steps)
                fetch_rows([each for data, own, _ in sources for each in data.extents(own, names)])
            return together(block, steps, names)

    def in_place(
        self, block: Block, steps: range, names: Sequence[str], row_bytes: int, *, may_wait: bool
    ) -> Slices:
        """Return large rows as a stream whose bulk stays where it is. May raise NotInMemory."""
        with self._watching(may_wait=may_wait):
            found = {name: _values(block, steps, name) for name in names}
            values = {name: slices for name, slices in found.items() if slices is not None}
            rows, size = block.rows_of(steps), sum(each.size for each in values.values())
            check_batch_bytes(size // len(steps))
            # They must be the bulk, and fit the 32-bit offsets of one batch.
            if not row_bytes * (rows.stop - rows.start) <= 2 * size < 1 << 32:
                return as_stream(row_by_row(block, steps, names))
            return _around(block, steps, names, values)

    @contextmanager
    def _watching(self, *, may_wait: bool) -> Iterator[None]:
        if self.was_cold and not may_wait:
            raise NotInMemory
        faults = major_faults()
        yield
        self.was_cold = major_faults() > faults


def _values(block: Block, steps: range, name: str) -> Slices | None:
    """Return a column of bytes or text as slices of the cache, if it is stored as it is served."""
    rows, regions = block.rows_of(steps), list[Region]()
    table = np.empty((3, rows.stop - rows.start), np.int64)
    for data, samples, places in block.by_source(steps):
        if not isinstance(data, RowDataset) or (ranges := data.values(samples, name)) is None:
            return None
        for own, buffer, starts, stops in ranges:
            table[0, places[own]], table[1:, places[own]] = len(regions), (starts, stops)
            regions.append(region_of(buffer))
    return Slices(regions, table)


def _around(block: Block, steps: range, names: Sequence[str], values: dict[str, Slices]) -> Slices:
    """Return one batch as a stream, with some columns' values left where they are.

    A batch for each row costs more than to copy 100 KB. So Arrow writes a single one around blank
    buffers of the right sizes, which it never reads, and the values take their places.
    """
    schema = block.split.batch_schema.arrow_schema()
    others = [name for name in names if name not in values]
    columns = (
        dict(zip(others, together(block, steps, others)[0].columns, strict=True)) if others else {}
    )
    blanks: dict[tuple[int, int], Slices] = {}
    for name, slices in values.items():
        kind, blank = schema.field(name).type, pa.py_buffer(np.empty(slices.size, np.uint8))
        edges = bounds_of(slices.table[2] - slices.table[1])
        is_large = pa.types.is_large_binary(kind) or pa.types.is_large_string(kind)
        offsets = pa.py_buffer(edges if is_large else edges.astype(np.int32))
        columns[name] = pa.Array.from_buffers(kind, len(edges) - 1, [None, offsets, blank])
        blanks[blank.address, blank.size] = slices
    fields = pa.schema(map(schema.field, names))
    batch = pa.RecordBatch.from_arrays([columns[name] for name in names], schema=fields)
    written = [pa.py_buffer(each) if isinstance(each, bytes) else each for each in _write([batch])]
    parts = [
        blanks.pop((each.address, each.size), Slices.whole([Region(memoryview(each).cast("B"))]))
        for each in written
    ]
    assert not any(size for _, size in blanks), "Arrow has copied a blank buffer"
    return Slices.chain(parts)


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
    regions, small = list[Region](), list[Any]()
    for each in _write(batches):
        if isinstance(each, pa.Buffer) and each.size >= least:
            regions += Region(memoryview(b"".join(small))), region_of(each)
            small.clear()
        else:
            small.append(each)
    return Slices.whole([*regions, Region(memoryview(b"".join(small)))])


def in_files(stream: Slices) -> Slices:
    """Return those parts of a stream that lie in files."""
    return Slices.whole([region for region in stream.regions if region.file])


def _write(batches: Sequence[pa.RecordBatch]) -> list[Any]:
    with pa.ipc.new_stream(written := _Written(), batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return written


class _Written(list[Any]):
    """A file that keeps what is written to it. Arrow hands over its buffers without a copy."""

    write, closed = list.append, False
