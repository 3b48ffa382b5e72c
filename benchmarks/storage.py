"""The size of the cache and the speed of its index: `python -m benchmarks.storage`."""

import argparse
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from feedline_server.data import (
    BatchSchema,
    Cache,
    PathResolver,
    Preparer,
    SourceManifest,
    TokenDataset,
    open_dataset,
)
from feedline_server.data.cache.entries import size_of
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec

LENGTH, DOCUMENTS = 500, 40_000
AT_ONCE = 1_000_000


def write_megatron(prefix: Path, documents: int, length: int) -> None:
    """Write an index of documents of one length, and a sparse file of zeros as their ids."""
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1))
        for step, count in ((0, documents), (2 * length, documents), (1, documents + 1)):
            for first in range(0, count, AT_ONCE):
                numbers = np.arange(first, min(first + AT_ONCE, count))
                index.write((numbers * step if step else np.full(len(numbers), length, "<i4")).data)
    with prefix.with_suffix(".bin").open("wb") as ids:
        ids.truncate(2 * length * documents)


def prepare(cache: Cache, path: Path, **keys: Any) -> tuple[BatchSchema, SourceManifest]:
    """Prepare one file as a job would."""
    with closing(Preparer(cache, 1)) as preparer:
        schema, manifests = preparer.prepare_job(
            SampleSpec(**keys),
            {"a": SourceSpec(path=str(path))},
            PathResolver(Path()),
            lambda _: None,
        )
    return schema, manifests["a"]


def sizes(folder: Path) -> None:
    """Print the cache's size over that of the tokens, at 2 bytes each."""
    (folder / "text.txt").write_text(("a" * (LENGTH - 1) + "\n") * DOCUMENTS)
    np.save(folder / "rows.npy", np.ones((DOCUMENTS, LENGTH), "u2"))
    np.save(folder / "stream.npy", np.ones(DOCUMENTS * LENGTH, "u2"))
    write_megatron(folder / "megatron", DOCUMENTS, LENGTH)
    tokens = 2 * LENGTH * DOCUMENTS
    for name in ("text.txt", "rows.npy", "stream.npy", "megatron.bin"):
        ratios = []
        for mode, repack in (("pack", False), ("pack", True), ("binpack", True)):
            with tempfile.TemporaryDirectory(dir=folder) as own:
                cache, keys = Cache(Path(own)), {"mode": mode, "repack": repack}
                prepare(cache, folder / name, seq_len=2048, tokenizer="bytes", **keys)
                first = size_of(cache.root)
                prepare(cache, folder / name, seq_len=8192, tokenizer="bytes", **keys)
                more = size_of(cache.root) - first
            ratios.append(f"{mode}{' repack' * repack} {first / tokens:.3f} +{more / tokens:.3f}")
        print(f"{name} (+ for a second seq_len): {', '.join(ratios)}")


def timed(what: str, work: Callable[[], Any]) -> Any:
    """Print how long something takes, and return its result."""
    started = time.perf_counter()
    result = work()
    print(f"{what}: {time.perf_counter() - started:.4f} s", flush=True)
    return result


def index(folder: Path, documents: int) -> None:
    """Print the times of a large source, whose documents are short so that hashing is quick."""
    write_megatron(folder / "large", documents, 8)
    cache, keys = Cache(folder / "cache"), {"mode": "pack", "seq_len": 2048, "repack": True}
    made = timed(
        f"prepare {documents:,} documents", lambda: prepare(cache, folder / "large.bin", **keys)
    )
    data: TokenDataset = timed("open", lambda: open_dataset(cache, *made))
    rows = np.random.default_rng(0).integers(0, documents, 100_000)
    records = timed("100,000 rows to records", lambda: data.records_at(0, rows))
    timed("100,000 records to pieces", lambda: data.samples_of(records))


def main() -> None:
    """Measure both."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10**7, help="each takes 80 bytes of disk")
    documents = parser.parse_args().documents
    with tempfile.TemporaryDirectory() as folder:
        sizes(Path(folder))
        index(Path(folder), documents)


if __name__ == "__main__":
    main()
