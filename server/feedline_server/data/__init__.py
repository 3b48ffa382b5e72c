"""From users' files to samples: readers, tokenizing, packing and the cache."""

from .access import Access
from .cache import Cache
from .errors import DataError, Forbidden
from .layout import SAMPLE
from .pins import Contract, Pin, PinnedFile, Progress
from .preparer import Preparer
from .samples import RowSamples, TokenSamples, open_samples
from .shaping import Shaping
from .spec import SourceSpec, Strict, suggest

__all__ = [
    "SAMPLE",
    "Access",
    "Cache",
    "Contract",
    "DataError",
    "Forbidden",
    "Pin",
    "PinnedFile",
    "Preparer",
    "Progress",
    "RowSamples",
    "Shaping",
    "SourceSpec",
    "Strict",
    "TokenSamples",
    "open_samples",
    "suggest",
]
