"""Random access to prepared samples, through memory maps.

Opening a dataset copies nothing, and threads may share one. Start with `TokenDataset` in
`tokens.py`, whose rows are lists of segments. `indexed.py` reads today's layouts and `released.py`
those of version 1. `rebinning.py` bins an epoch anew, and `records.py` reads the columns of shards.
`fetching.py` gets from the disk what those are about to read.
"""

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import BatchSchema, SourceManifest
from feedline_server.data.datasets.indexed import IndexedDataset
from feedline_server.data.datasets.records import RowDataset
from feedline_server.data.datasets.released import CopiedDataset
from feedline_server.data.datasets.segments import Binning, Rows
from feedline_server.data.datasets.tokens import TokenDataset

__all__ = ["Binning", "Dataset", "RowDataset", "Rows", "TokenDataset", "open_dataset"]

Dataset = TokenDataset | RowDataset
_TOKEN_DATASETS: dict[int, type[TokenDataset]] = {1: CopiedDataset, 2: IndexedDataset}
"""By the format version of the layout."""


def open_dataset(
    cache: Cache, batch_schema: BatchSchema, manifest: SourceManifest, home: Cache | None = None
) -> Dataset:
    """`home` has the tokenizer, if `cache` is that of one streamed file."""
    if manifest.layout is None or not batch_schema.mode.has_tokens:
        return RowDataset(cache, batch_schema, manifest)
    reader = cache.reader("layouts", manifest.layout, _TOKEN_DATASETS)
    return reader(cache, batch_schema, manifest, manifest.layout, home or cache)
