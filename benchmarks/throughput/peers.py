"""The other loaders, each at its fastest, and NumPy loops that do the least that a loader must.

Each function gives batches without end: int64 tensors of .npy files, or lists of str of Parquet
files. Workers and threads made all of them slower, unless one is named here.
"""

import contextlib
import io
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.throughput.workloads import ROW_BYTES, SEQ_LEN, SHARES


class _Mapped:
    """A source's rows in a memory map."""

    def __init__(self, file: Path) -> None:
        self.is_text = file.suffix == ".parquet"
        self._file = file.with_suffix(".npy")
        if not self._file.exists():
            texts = pq.read_table(file)["text"].to_pylist()
            np.save(self._file, np.frombuffer("".join(texts).encode(), np.uint8))
        width = ROW_BYTES if self.is_text else SEQ_LEN
        self.rows = np.asarray(np.load(self._file, mmap_mode="r")).reshape(-1, width)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index].tobytes().decode() if self.is_text else self.rows[index]

    def __reduce__(self) -> Any:
        return _Mapped, (self._file.with_suffix(".parquet") if self.is_text else self._file,)


def _stack(rows: list[Any]) -> Any:
    return list(rows) if isinstance(rows[0], str) else torch.from_numpy(np.array(rows, np.int64))


def numpy_tokens(files: list[Path], batch_size: int) -> Iterator[Any]:
    """Random rows of one memory map: nothing to mix, and nothing to resume from."""
    if not (joined := files[0].with_suffix(".joined.npy")).exists():
        np.save(joined, np.concatenate([np.load(file) for file in files]))
    rows, chance = _Mapped(joined).rows, np.random.default_rng(0)
    while True:
        for picks in chance.integers(len(rows), size=(1024, batch_size)):
            yield rows[picks].astype(np.int64)


def numpy_rows(files: list[Path], batch_size: int) -> Iterator[Any]:
    """A plan drawn up beforehand, and nothing to resume from."""
    sources, chance = [_Mapped(file) for file in files], np.random.default_rng(0)
    while True:
        picks = chance.choice(len(sources), 1024 * batch_size, p=SHARES)
        places = chance.integers(np.array([len(source) for source in sources])[picks])
        plan = list(zip(picks.tolist(), places.tolist(), strict=True))
        for start in range(0, len(plan), batch_size):
            yield _stack([sources[pick][row] for pick, row in plan[start : start + batch_size]])


def grain(files: list[Path], batch_size: int, workers: int = 0) -> Iterator[Any]:
    """`MapDataset.mix` on memory maps."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    parts = [grain.MapDataset.source(_Mapped(file)).shuffle(seed=0).repeat() for file in files]
    batches = grain.MapDataset.mix(parts, SHARES).batch(batch_size, batch_fn=_stack)
    stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(workers, 64))
    return iter(stream)


def _interleaved(files: list[Path], *, in_memory: bool) -> Any:
    import datasets

    datasets.disable_progress_bars()
    parts = []
    for file in files:
        if not (saved := file.with_suffix(".datasets")).exists():
            if file.suffix == ".npy":
                table = pa.table({"ids": pa.FixedSizeListArray.from_arrays(np.load(file), SEQ_LEN)})
            else:
                table = pq.read_table(file)
            datasets.Dataset(table).save_to_disk(saved)
        parts.append(datasets.load_from_disk(saved, keep_in_memory=in_memory).shuffle(seed=0))
    return datasets.interleave_datasets(parts, list(SHARES), seed=0).with_format("arrow")


def _from_arrow(table: pa.Table) -> Any:
    if table.column_names == ["text"]:
        return table.column(0).to_pylist()
    ids = table.column(0).combine_chunks().flatten().to_numpy()
    return torch.from_numpy(ids.astype(np.int64).reshape(-1, SEQ_LEN))


def datasets_loader(files: list[Path], batch_size: int) -> Iterator[Any]:
    """`interleave_datasets` in Arrow format, through a DataLoader with a batch sampler."""
    mixed = _interleaved(files, in_memory=False)
    sampler = torch.utils.data.BatchSampler(range(len(mixed)), batch_size, drop_last=True)
    while True:
        yield from torch.utils.data.DataLoader(mixed, None, sampler=sampler, collate_fn=_from_arrow)


def datasets_by_hand(files: list[Path], batch_size: int) -> Iterator[Any]:
    """The same held in memory, and sliced without a loader."""
    mixed = _interleaved(files, in_memory=True)
    for number in count():
        start = number % (len(mixed) // batch_size) * batch_size
        yield _from_arrow(mixed[start : start + batch_size])


def zephon(files: list[Path], batch_size: int) -> Iterator[Any]:
    """`StaticMixtureWorkSource` on shards in memory, with the inline runner and no prefetching."""
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import StaticMixtureWorkSource

    parts = {}
    for file, share in zip(files, SHARES, strict=True):
        rows = _Mapped(file)
        shard = InMemoryShard([{"row": rows[index]} for index in range(len(rows))])
        parts[file.stem] = Dataset.from_dict(file.stem, {0: shard}), share
    source = StaticMixtureWorkSource(
        [dataset for dataset, _ in parts.values()],
        {name: share for name, (_, share) in parts.items()},
        chunk_size=min(16_384, *(len(dataset) for dataset, _ in parts.values())),
        shuffle_within_shard=True,
        exhausted_policy="repeat",
    )
    pipeline = Pipeline(source).fetch(parallelism=1).batch(batch_size)
    for batch in pipeline.options(runner="inline", prefetch_batches=0, default_stage_prefetch=0):
        yield _stack([record.payload["row"] for record in batch.records])


def litdata(files: list[Path], batch_size: int) -> Iterator[Any]:
    """`CombinedStreamingDataset`, with `TokensLoader` for tokens."""
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache, TokensLoader

    parts = []
    for file in files:
        rows, folder = _Mapped(file), file.with_suffix(".litdata")
        options = {} if rows.is_text else {"item_loader": TokensLoader(SEQ_LEN)}
        if not folder.exists():
            folder.mkdir()
            with contextlib.redirect_stdout(io.StringIO()):
                cache = Cache(str(folder), chunk_bytes="64MB", **options)
                for index in range(len(rows)):
                    cache[index] = rows[index] if rows.is_text else np.array(rows[index])
                cache.done()
                cache.merge()
        parts.append(StreamingDataset(str(folder), shuffle=True, **options))
    mixed = CombinedStreamingDataset(parts, weights=SHARES, iterate_over_all=False)
    loader = StreamingDataLoader(mixed, batch_size=batch_size, collate_fn=_stack, drop_last=True)
    while True:
        yield from loader
