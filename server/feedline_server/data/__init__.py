"""From users' files to samples: readers, tokenizing, packing and the cache."""

from .errors import DataError, Forbidden
from .pins import Contract, Pin, PinnedFile, Progress
from .spec import Shaping, SourceSpec, Strict, suggest

__all__ = [
    "Contract",
    "DataError",
    "Forbidden",
    "Pin",
    "PinnedFile",
    "Progress",
    "Shaping",
    "SourceSpec",
    "Strict",
    "suggest",
]
