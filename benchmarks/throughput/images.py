"""JPEGs that are decoded, cropped and flipped into tensors, by the same function in all loaders."""

import io
import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.throughput.race import Entrant
from benchmarks.throughput.rates import feedline
from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import SHARES, Workloads, submit

BATCH_SIZE, SIDE = 32, 224


def images(work: Workloads, report: Report) -> None:
    """Feedline has a worker for each core. The peers are tried with that many and more."""
    cores, units = os.cpu_count() or 1, BATCH_SIZE

    def peer(name: str, start: Any, counts: set[int]) -> dict[str, Entrant]:
        return {
            f"{name}, {count} workers": Entrant(partial(start, work.photos, count), units)
            for count in sorted(counts)
        }

    loaders = peer("DataLoader", data_loader, {cores, cores + 1, 2 * cores})
    pipelines = peer("SPDL", spdl, {cores, 2 * cores})
    with work.server() as server:
        job = submit(server, work.photos, BATCH_SIZE)
        ours = partial(feedline, server, job, units, fields=["bytes"], transform=transform)
        entrants = {"Feedline": ours(workers=cores), "Feedline, 1 worker": ours(observe=True)}
        got = report.race(f"JPEGs, batch {BATCH_SIZE} (images/s)", entrants | loaders | pipelines)
    report.ratio("Against the fastest DataLoader", got["Feedline"], [got[n] for n in loaders], 1)
    report.ratio("Against the fastest SPDL", got["Feedline"], [got[n] for n in pipelines], 0)
    report.ratio("Against one worker", got["Feedline"], [got["Feedline, 1 worker"]], 0)


def augment(jpeg: bytes, chance: np.random.Generator) -> np.ndarray:
    """Return a random part of a JPEG as uint8 [SIDE, SIDE, 3], mirrored half of the time."""
    image = Image.open(io.BytesIO(jpeg))
    size = np.array(image.size) * chance.uniform(0.4, 1, 2)
    corner = (image.size - size) * chance.random(2)
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (*corner, *(corner + size)))
    if chance.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image)


def transform(batch: dict[str, Any], chance: np.random.Generator) -> dict[str, Any]:
    """Turn a batch of JPEGs into one tensor."""
    pixels = np.stack([augment(jpeg, chance) for jpeg in batch["bytes"]])
    return {"pixels": torch.from_numpy(pixels)}


def _batches_of_files(folders: list[Path]) -> Iterator[tuple[int, list[str]]]:
    """Yield a seed and the files of each batch, with no epoch's end to hold a loader up."""
    sources = [[str(file) for file in sorted(each.rglob("*.jpg"))] for each in folders]
    chance = np.random.default_rng(0)
    while True:
        picks = [sources[pick] for pick in chance.choice(len(sources), BATCH_SIZE, p=SHARES)]
        yield int(chance.integers(2**62)), [files[chance.integers(len(files))] for files in picks]


def _load(task: tuple[int, list[str]]) -> dict[str, Any]:
    seed, files = task
    batch = {"bytes": [Path(file).read_bytes() for file in files]}
    return transform(batch, np.random.default_rng(seed))


class _Files(torch.utils.data.Dataset):
    def __getitems__(self, task: tuple[int, list[str]]) -> list[torch.Tensor]:
        chance = np.random.default_rng(task[0])
        return [torch.from_numpy(augment(Path(file).read_bytes(), chance)) for file in task[1]]


def data_loader(folders: list[Path], workers: int) -> Iterator[Any]:
    """Worker processes, whose default collation stacks a batch straight into shared memory."""
    warnings.filterwarnings("ignore", "The given NumPy array is not writable|This DataLoader will")
    yield from torch.utils.data.DataLoader(
        _Files(),
        batch_sampler=_batches_of_files(folders),
        num_workers=workers,
        multiprocessing_context="fork",
    )


def spdl(folders: list[Path], workers: int) -> Iterator[Any]:
    """A pipeline of threads, each on a batch, in the order in which they are done."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(_batches_of_files(folders))
    pipeline = builder.pipe(_load, concurrency=workers).add_sink(2).build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline
