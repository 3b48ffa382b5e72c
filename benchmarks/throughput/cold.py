"""Reading data that is not in memory, beside 16 threads of `pread`. It needs Linux.

Each turn has a new server, because the kernel drops only pages that nothing maps, and reads a tenth
of the data. The server's checksum scan is off, as its 64 MB/s would count as read for the rows.
"""

import gc
import os
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import (
    BLOB_BYTES,
    END_ID,
    PACK,
    ROW_BYTES,
    SEQ_LEN,
    Workloads,
    submit,
)
from tests.support import wait_until
from tests.support.service import Service

BYTES, BATCH, THREADS = 2e9, 64, 16
DOCUMENT = 500
_WITHOUT_SCAN = (
    "import runpy; from feedline_server.jobs.admin.upkeep import Upkeep;"
    "Upkeep._scan = lambda _: None; runpy.run_module('feedline_server', run_name='__main__')"
)


@dataclass
class Case:
    """A job of one file, and the size of a row and of each read that the reference makes."""

    file: str
    row_bytes: int
    read_bytes: int
    source: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)


ROW, COPIED = 2 * SEQ_LEN, {"in_place": False}
CASES = {
    "pack": Case("cold.bin", ROW, ROW, COPIED, PACK),
    "repack": Case("cold.bin", ROW, 2 * DOCUMENT, COPIED, PACK | {"repack": True}),
    "Megatron in place": Case("cold.bin", ROW, ROW, {}, PACK),
    "rows of 1 KB": Case("small.arrow", ROW_BYTES, ROW_BYTES),
    "rows of 100 KB": Case("large.arrow", BLOB_BYTES, BLOB_BYTES),
}


class Turn(NamedTuple):
    """Rows a second, bytes read for each byte served, and the seconds of each health check."""

    rate: float
    read: float
    waits: list[float]


def cold(work: Workloads, report: Report) -> None:
    """Every case from the disk, and then with 1 ms added to each read."""
    write_files(work.folder, BYTES * work.scale)
    with work.server() as server:
        jobs = {name: submit_case(server, case) for name, case in CASES.items()}
        server.kill()
        for name, job in jobs.items():
            compare(report, work, work.folder, name, job)
        if not (find_spec("mfusepy") and os.access("/dev/fuse", os.W_OK)):
            print("  With 1 ms added to each read: not measured, for want of FUSE and mfusepy")
        else:
            with delayed(work.folder) as folder:
                for name in ("pack", "repack", "rows of 1 KB"):
                    compare(report, work, folder, name, jobs[name])
        server.start()


def submit_case(server: Service, case: Case) -> str:
    """Return the name of a case's job, once it is ready."""
    return submit(server, [server.folder / case.file], BATCH, case.source, **case.keys)


def compare(report: Report, work: Workloads, folder: Path, name: str, job: str) -> None:
    """Take turns at one case, whose files are read through `folder`."""
    case, is_delayed = CASES[name], folder != work.folder
    size = (folder / case.file).stat().st_size / (50 if is_delayed else 10)
    steps = max(2, int(min(size, 50_000 * case.read_bytes) / case.row_bytes / BATCH))
    turns: dict[str, list[Turn]] = {"pread": [], "direct": [], "sent": []}
    for _ in range(min(report.rounds, 3)):
        for way, taken in turns.items():
            if way == "pread":
                drop(work.folder, folder)
                taken.append(_pread(folder / case.file, case, steps * BATCH))
                continue
            cache = folder / ".feedline" / "cache"
            with _Unscanned(work.folder, "--store", work.store, "--cache", cache) as server:
                drop(work.folder, folder)
                taken.append(_read(server, job, case, steps, direct=way == "direct"))
    report.heading(f"A cold cache, {name}{', 1 ms added to each read' * is_delayed} (rows/s)")
    rates = {way: median(turn.rate for turn in taken) for way, taken in turns.items()}
    reads = {way: median(turn.read for turn in taken) for way, taken in turns.items()}
    for way, taken in turns.items():
        print(f"  {way:34}{rates[way]:6.0f} ({min(taken).rate:.0f}-{max(taken).rate:.0f})")
    for way in ("direct", "sent"):
        report.figure(f"Against pread, {way}", rates[way] / rates["pread"], "x", least=0.7)
        if is_delayed:  # The process that delays reads the disk, and not these.
            pass
        elif case.read_bytes < ROW and not case.keys:
            pages = reads[way] / reads["pread"]
            report.figure(f"Read against the pages touched, {way}", pages, "x", most=1.2)
        else:
            report.figure(f"Read for each byte served, {way}", reads[way], "bytes", most=3)
        waits = np.concatenate([turn.waits for turn in turns[way]]) * 1e3
        print(f"  A health check meanwhile: median {median(waits):.1f} ms, most {max(waits):.1f}")


def write_files(folder: Path, size: float) -> None:
    """Write Megatron's files, with documents of 500 tokens on average, and two tables."""
    chance = np.random.default_rng(0)
    lengths = chance.integers(DOCUMENT // 2, DOCUMENT * 3 // 2, int(size / 2 / DOCUMENT), "<i4")
    count, starts = len(lengths), 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    index = header, lengths.data, starts.data, np.arange(count + 1).data
    (folder / "cold.idx").write_bytes(b"".join(index))
    with (folder / "cold.bin").open("wb") as file:
        for part in np.array_split(lengths, 100):
            file.write(chance.integers(END_ID, size=part.sum(), dtype="u2").data)
    for name, width in (("small.arrow", ROW_BYTES), ("large.arrow", BLOB_BYTES)):
        letters = chance.integers(97, 123, (int(size / 100 / width) + 1, width), np.uint8)
        batch = pa.record_batch({"text": [row.tobytes().decode() for row in letters]})
        with pa.ipc.new_file(folder / name, batch.schema) as writer:
            for _ in range(100):
                writer.write_batch(batch)


def drop(*folders: Path) -> None:
    """Have the kernel forget the pages of all data in some folders."""
    gc.collect()  # The last reader's maps.
    for folder in dict.fromkeys(folders):
        for path in [*folder.rglob("*.bin"), *folder.rglob("*.arrow")]:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def delayed(folder: Path) -> Iterator[Path]:
    """Mount a folder again beside itself, so that each read takes 1 ms longer."""
    (mount := folder.with_name(f"{folder.name}-delayed")).mkdir()
    script = Path(__file__).parents[1] / "delayed_folder.py"
    with subprocess.Popen([sys.executable, script, folder, mount]) as process:
        try:
            wait_until(mount.is_mount, "the mount")
            yield mount
        finally:
            subprocess.run(["fusermount3", "-uz", mount], check=False)
            process.wait()
            with suppress(OSError):
                mount.rmdir()


class _Unscanned(Service):
    def spawn(self) -> None:
        ports = "--grpc-port", str(self.grpc_port), "--http-port", str(self.http_port)
        command = [sys.executable, "-c", _WITHOUT_SCAN, "serve", *ports, *self.arguments]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)


def _bytes_read(*others: int) -> int:
    return sum(psutil.Process(pid).io_counters().read_bytes for pid in (os.getpid(), *others))


def _pread(path: Path, case: Case, rows: int) -> Turn:
    size, count = case.read_bytes, rows * case.row_bytes // case.read_bytes
    places = np.random.default_rng().integers(path.stat().st_size // size, size=count)
    offsets = iter((places * size).tolist())

    def read_each(descriptor: int) -> int:
        return sum(len(os.pread(descriptor, size, offset)) for offset in offsets)

    with path.open("rb") as file, ThreadPoolExecutor(THREADS) as pool:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        before, started = _bytes_read(), time.perf_counter()
        served = sum(pool.map(read_each, [file.fileno()] * THREADS))
        return Turn(rows / (time.perf_counter() - started), (_bytes_read() - before) / served, [])


def _read(server: Service, job: str, case: Case, steps: int, *, direct: bool) -> Turn:
    """The time counts from the first batch, and the bytes from before the reader opens."""
    before, fields = _bytes_read(server.process.pid), ["input_ids" if case.keys else "text"]
    options = {"observe": True, "start_step": 0, "direct": direct, "fields": fields}
    with server.loader(job, **options) as loader, ThreadPoolExecutor(1) as pool:
        next(batches := iter(loader))
        started, waits = time.perf_counter(), []
        ended = pool.submit(lambda: ([0 for _ in islice(batches, steps)], time.perf_counter())[1])
        while not (waits and ended.done()):
            waits.append(_health_check(server))
            time.sleep(0.02)
        read = (_bytes_read(server.process.pid) - before) / ((steps + 1) * BATCH * case.row_bytes)
        return Turn(steps * BATCH / (ended.result() - started), read, waits)


def _health_check(server: Service) -> float:
    """The event loop that sends frames answers this too."""
    with closing(HTTPConnection("127.0.0.1", server.http_port)) as connection:
        started = time.perf_counter()
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        return time.perf_counter() - started
