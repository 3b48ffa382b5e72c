"""Feedline's client: training batches from a Feedline server.

Start at `loader.py`: a Loader is the iterator that a training loop reads. It receives frames (a few
steps of one rank's rows) through `_rpc`, and turns them into tensors through `_batches`.
`control.py` creates and changes jobs over REST, and `_load.py` gives a Loader a server of its own.
"""

from feedline._load import load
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
from feedline.outlook import Outlook, Shape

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
    "Shape",
    "StaleError",
    "UnavailableError",
    "load",
]
