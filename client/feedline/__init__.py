"""Feedline's client: training batches from a Feedline server."""

from feedline.control import Control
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
from feedline.outlook import Outlook

__all__ = [
    "AccessError",
    "BatchInfo",
    "ConflictError",
    "Control",
    "FeedlineError",
    "InvalidError",
    "Loader",
    "NotFoundError",
    "Outlook",
    "StaleError",
    "UnavailableError",
]
