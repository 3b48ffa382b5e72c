"""What is not in memory is read exactly, and never by a thread that must not wait."""

import mmap
import os

import numpy as np
import psutil
import pyarrow as pa
import pytest

from feedline._gather import NotInMemory, major_faults
from feedline_server.data.cache.maps import MappedFile
from feedline_server.data.datasets.fetching import as_table, extents_of, fetch_rows
from feedline_server.jobs.batches.columns import ColumnReader

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
ROWS = 20_000


class ColdFile(MappedFile):
    def __init__(self, path):
        super().__init__(str(path), str(path))
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            before = pages_read()
            file.read(1)
            if pages_read() == before:
                pytest.skip("this file system keeps its files in memory")

    def _open(self):
        with pa.memory_map(self.path) as file:
            return file.read_buffer()

    def _look(self):
        pass

    def _damaged(self, fault):
        raise AssertionError(fault)


def pages_read():
    return psutil.Process().io_counters().read_bytes // mmap.PAGESIZE


def cold_batch(path, column):
    batch = pa.record_batch({"a": column})
    with pa.ipc.new_file(path, batch.schema) as writer:
        writer.write_batch(batch)
    file = ColdFile(path)
    return file, file.read(lambda buffer: pa.ipc.open_file(buffer).get_batch(0))


def test_a_table_reads_only_the_pages_that_are_asked_for_and_waits_for_few(tmp_path):
    np.arange(2_000_000).tofile(tmp_path / "table")
    file, places = ColdFile(tmp_path / "table"), np.random.default_rng(0).integers(2e6, size=300)
    places[-1] = 1_999_999
    table, pages, faults = file.read(as_table, "<i8"), pages_read(), major_faults()
    assert table.take(places).tolist() == places.tolist()
    assert major_faults() - faults <= 8
    assert pages_read() - pages <= 1.2 * len(places)


TEXTS = [None if n % 7 == 0 else f"{n:0300}" for n in range(ROWS)]
NUMBERS = np.arange(ROWS * 50)
COLUMNS = {
    "text": lambda: pa.array(TEXTS),
    "large": lambda: pa.array(TEXTS, pa.large_string()),
    "lists": lambda: pa.ListArray.from_arrays(np.arange(ROWS + 1) * 50, NUMBERS),
    "fixed": lambda: pa.FixedSizeListArray.from_arrays(NUMBERS, 50),
    "struct": lambda: pa.array({"text": text, "even": not text, "none": None} for text in TEXTS),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_rows_that_were_fetched_are_taken_without_the_disk(tmp_path, kind):
    _file, batch = cold_batch(tmp_path / "rows", column := COLUMNS[kind]())
    rows = np.random.default_rng(0).integers(ROWS - 5, size=100)
    expected, stored, pages = column[5:].take(rows), batch["a"][5:], pages_read()
    fetch_rows([extents_of(stored, rows, rows + 1)])
    assert pages_read() - pages <= 1.5 * len(rows) + 50
    faults = major_faults()
    assert stored.take(rows) == expected
    assert major_faults() - faults <= 1


def test_cold_rows_are_left_to_a_thread_until_they_are_warm_again(tmp_path):
    _file, batch = cold_batch(tmp_path / "rows", pa.array(TEXTS))
    rows = np.random.default_rng(0).integers(ROWS, size=100)

    class Block:
        def by_source(self, _):
            return [(self, rows, np.arange(len(rows)))]

        def each(self, samples, _):
            return [batch.slice(sample, 1) for sample in samples]

        def take(self, samples, _):
            return batch.take(samples)

        def extents(self, samples, _):
            return [extents_of(batch["a"], samples, samples + 1)]

    reader, wanted = ColumnReader(), (Block(), range(1), ["a"])
    with pytest.raises(NotInMemory):
        reader.read(*wanted, may_wait=False)
    for may_wait in (True, True, False):
        (taken,) = reader.read(*wanted, may_wait=may_wait)
        assert taken["a"].to_pylist() == [TEXTS[row] for row in rows]
