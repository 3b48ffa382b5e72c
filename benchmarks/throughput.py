"""Workload T, beside `datasets` through a DataLoader: `python -m benchmarks.throughput`.

100 M uint16 tokens in three sources at 0.6, 0.3 and 0.1, shuffled, as int64 tensors of 2,048.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from feedline import Loader
from tests.support.redis_server import RedisServer
from tests.support.servers import ServerProcess

SEQ_LEN, TOKENS, SHARES, ROUNDS = 2048, 100_000_000, (0.6, 0.3, 0.1), 5


def through_datasets(files: list[Path], batch_size: int) -> Iterator[Any]:
    """Arrow format, a batch sampler and no workers: its fastest setting."""
    parts = []
    for file in files:
        rows = pa.FixedSizeListArray.from_arrays(np.load(file), SEQ_LEN)
        datasets.Dataset(pa.table({"ids": rows})).save_to_disk(file.with_suffix(f".{batch_size}"))
        parts.append(datasets.load_from_disk(file.with_suffix(f".{batch_size}")).shuffle(seed=0))
    mixed = datasets.interleave_datasets(parts, list(SHARES), seed=0).with_format("arrow")
    sampler = torch.utils.data.BatchSampler(range(len(mixed)), batch_size, drop_last=True)

    def collate(table: pa.Table) -> Any:
        ids = table["ids"].combine_chunks().flatten().to_numpy()
        return torch.from_numpy(ids.astype(np.int64).reshape(-1, SEQ_LEN))

    while True:
        yield from torch.utils.data.DataLoader(mixed, None, sampler=sampler, collate_fn=collate)


def rate(batches: Iterator[Any], batch_size: int) -> float:
    """Read the workload's worth of tokens, and return millions of them a second."""
    started = time.perf_counter()
    count = sum(1 for _ in islice(batches, TOKENS // SEQ_LEN // batch_size))
    return count * batch_size * SEQ_LEN / (time.perf_counter() - started) / 1e6


def main() -> None:
    """Print the median rates for each batch size."""
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name, RedisServer(name) as redis:
        files = [Path(name, f"source{index}.npy") for index in range(len(SHARES))]
        for file, share in zip(files, SHARES, strict=True):
            size = int(TOKENS * share) // SEQ_LEN * SEQ_LEN
            np.save(file, np.random.default_rng(size).integers(50_257, size=size, dtype="u2"))
        sources = {
            f.stem: {"path": f.name, "weight": w} for f, w in zip(files, SHARES, strict=True)
        }
        for size in (8, 64):
            job = {"name": f"t{size}", "mode": "pack", "seq_len": SEQ_LEN, "batch_size": size}
            Path(name, "job.yaml").write_text(json.dumps(job | {"sources": sources}))
            with (
                ServerProcess(name, "job.yaml", "--store", redis.url) as server,
                Loader(server.address, f"t{size}", fields=["input_ids"]) as loader,
            ):
                both = loader, through_datasets(files, size)
                rounds = [[rate(batches, size) for batches in both] for _ in range(ROUNDS + 1)]
            ours, theirs = (statistics.median(r) for r in zip(*rounds[1:], strict=True))
            print(f"batch {size}: Feedline {ours:.0f}, datasets {theirs:.0f} M tokens/s")


if __name__ == "__main__":
    main()
