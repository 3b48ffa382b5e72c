"""From users' files to samples: readers, tokenizing, packing and the cache."""

from .access import Access
from .cache import Cache
from .errors import DataError, Forbidden, Unreachable, changed
from .layout import SAMPLE
from .pins import Contract, Count, Pin, PinnedFile, Progress
from .preparer import Preparer, Visits
from .samples import RowSamples, Samples, TokenSamples, open_samples
from .shaping import Shaping
from .shelf import DEFAULT_LIMIT, Shard
from .spec import SourceSpec, Strict, Weight, suggest

__all__ = [
    "DEFAULT_LIMIT",
    "SAMPLE",
    "Access",
    "Cache",
    "Contract",
    "Count",
    "DataError",
    "Forbidden",
    "Pin",
    "PinnedFile",
    "Preparer",
    "Progress",
    "RowSamples",
    "Samples",
    "Shaping",
    "Shard",
    "SourceSpec",
    "Strict",
    "TokenSamples",
    "Unreachable",
    "Visits",
    "Weight",
    "changed",
    "open_samples",
    "suggest",
]
