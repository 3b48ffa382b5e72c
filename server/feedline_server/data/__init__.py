"""From users' files to samples in the cache.

A file is found (`files`), parsed (`formats`), filtered and tokenized into a shard (`preprocess`,
`tokenization`), and a source's shards are laid out as samples (`packing`). `prepare` drives those
steps on `executors`, and `datasets` reads the result from the `cache`. Start with `Preparer` in
`prepare/preparer.py`. This module exports what the jobs layer uses.
"""

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import (
    RULES,
    BatchSchema,
    FileStats,
    ManifestFile,
    SourceManifest,
)
from feedline_server.data.cache.sample_files import SEGMENT
from feedline_server.data.datasets import (
    Binning,
    Dataset,
    RowDataset,
    Rows,
    TokenDataset,
    open_dataset,
)
from feedline_server.data.files.resolve import PathResolver
from feedline_server.data.prepare.preparer import Preparer, ShardOrder
from feedline_server.data.prepare.stream_cache import DEFAULT_LIMIT, HeldShard
from feedline_server.data.progress import Progress

__all__ = [
    "DEFAULT_LIMIT",
    "RULES",
    "SEGMENT",
    "BatchSchema",
    "Binning",
    "Cache",
    "Dataset",
    "FileStats",
    "HeldShard",
    "ManifestFile",
    "PathResolver",
    "Preparer",
    "Progress",
    "RowDataset",
    "Rows",
    "ShardOrder",
    "SourceManifest",
    "TokenDataset",
    "open_dataset",
]
