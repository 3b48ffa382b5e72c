"""Feedline's client: training batches from a Feedline server."""

from feedline.errors import (
    AccessError,
    ConflictError,
    FeedlineError,
    InvalidError,
    NotFoundError,
    StaleError,
    UnavailableError,
)
from feedline.frames import BatchInfo
from feedline.loader import Loader

__all__ = [
    "AccessError",
    "BatchInfo",
    "ConflictError",
    "FeedlineError",
    "InvalidError",
    "Loader",
    "NotFoundError",
    "StaleError",
    "UnavailableError",
]
