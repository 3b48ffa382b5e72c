"""How long a first batch takes, at any step of a job: `python -m benchmarks.seek`."""

import argparse
import statistics
import struct
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.prepare import MB, private_bytes
from feedline import Control
from tests.support.service import Service

PACK = {"mode": "pack", "seq_len": 2048, "batch_size": 8}
_DOCUMENTS_AT_ONCE = 1 << 22


def first_batch(server: Service, job: str, step: int) -> float:
    """Time a new loader from its creation to its first batch."""
    started = time.perf_counter()
    with server.loader(job, start_step=step, observe=True) as loader:
        next(loader)
        return time.perf_counter() - started


def submit(server: Service, sources: dict[str, Any], **keys: Any) -> str:
    """Make a job, and return its name once it is ready."""
    control = Control(server.url, timeout=120)
    name: str = control.submit(server.spec(sources=sources, **PACK | keys))["name"]
    control.wait(name)
    return name


def restart(server: Service) -> None:
    """Leave nothing in the server's memory but what serving any job at all brings there."""
    server.kill()
    server.start()
    first_batch(server, server.job(), 0)


def late(server: Service, _: argparse.Namespace) -> None:
    """Step 10⁹ against step 10."""
    sources = {}
    for weight in (6, 3, 1):
        path = server.folder / f"{weight}.npy"
        np.save(path, np.random.default_rng(weight).integers(50_000, size=10**6, dtype="u2"))
        sources[f"s{weight}"] = {"path": str(path), "weight": weight}
    job = submit(server, sources)
    rounds = [[first_batch(server, job, step) for step in (10, 10**9)] for _ in range(30)]
    early, later = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    print(f"step 10: {early:.1f} ms   step 10^9: {later:.1f} ms   {later / early:.2f} x")


def write_index(prefix: Path, documents: int) -> None:
    """Write a Megatron index of documents of about 500 tokens, and a .bin that is one hole."""
    lengths = np.random.default_rng(0).integers(1, 1000, documents, np.int32)
    firsts, done = range(0, documents, _DOCUMENTS_AT_ONCE), 0
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1))
        file.write(lengths.data)
        for first in firsts:
            sizes = 2 * lengths[first : first + _DOCUMENTS_AT_ONCE].astype(np.int64)
            file.write((done + np.cumsum(sizes) - sizes).data)
            done += int(sizes.sum())
        for first in range(0, documents + 1, _DOCUMENTS_AT_ONCE):
            file.write(np.arange(first, min(first + _DOCUMENTS_AT_ONCE, documents + 1)).data)
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(done)


def huge(server: Service, given: argparse.Namespace) -> None:
    """`repack` on one source of very many documents, and on one of a hundredth as many."""
    for documents in (given.documents // 100, given.documents):
        write_index(prefix := server.folder / f"index{documents}", documents)
        started = time.perf_counter()
        job = submit(server, {"web": {"path": f"{prefix}.idx"}}, repack=True)
        print(f"{documents:,} documents: prepared in {time.perf_counter() - started:.0f} s")
        restart(server)
        times = [first_batch(server, job, step) for step in (0, *(7**n for n in range(6, 14)))]
        held = private_bytes(psutil.Process(server.process.pid)) / MB
        print(
            f"  first batch: {statistics.median(times):.3f} s, at most {max(times):.3f} s; "
            f"the server's private memory: {held:.0f} MB"
        )


def changed(server: Service, given: argparse.Namespace) -> None:
    """After many appends, and 100 exclusions for each, all in the first epoch."""
    chance, files = np.random.default_rng(0), []
    for number in range(given.appends + 1):
        files.append(str(server.folder / f"more{number}.npy"))
        rows = 200 if number else 300 * given.appends
        np.save(files[-1], chance.integers(50_000, size=(rows, 100), dtype="u2"))
    schedule = [{"step": step, "append": {"web": file}} for step, file in enumerate(files) if step]
    gone = [{"file": files[0], "row": 3 * row} for row in range(100 * given.appends)]
    control = Control(server.url, timeout=120)
    print(f"{given.appends:,} appends and {len(gone):,} exclusions, from a new server")
    for title, keys in {"pad": {"mode": "pad"}, "pack": {}, "repack": {"repack": True}}.items():
        job = submit(
            server, {"web": {"path": files[0]}}, schedule=schedule, seq_len=128, steps=10**8, **keys
        )
        control.change(job, step=given.appends // 2, exclude={"web": gone})
        times = [first_batch(server, job, given.appends + 50)]
        for step in (given.appends + 100, 10**7):
            restart(server)
            times.append(first_batch(server, job, step))
        print(f"  {title}: {times[1]:.2f} s in that epoch, {times[2]:.2f} s in a later one")
        print(f"    The first seek, which walks the appends after the exclusion: {times[0]:.2f} s")


def main() -> None:
    """Print the figures of the sections that are asked for, or of all."""
    sections = {section.__name__: section for section in (late, huge, changed)}
    parser = argparse.ArgumentParser("python -m benchmarks.seek", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--documents", type=int, default=10**8)
    parser.add_argument("--appends", type=int, default=1000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Service(folder) as server:
        for name in given.only:
            sections[name](server, given)


if __name__ == "__main__":
    main()
