"""A job's journal: the events that are stored about it, which only ever grow.

Its length is the log's version. A replica catches up by reading the events past its own.
"""

from feedline_server.jobs.state.journal.events import (
    RECORD_FORMAT,
    ChangeEvent,
    Counted,
    Created,
    Event,
    ExcludedRows,
    Failed,
    MixtureSource,
    Prepared,
    creation,
    decode_events,
    encode_event,
    mixture_sources,
)
from feedline_server.jobs.state.journal.journal import Journal

__all__ = [
    "RECORD_FORMAT",
    "ChangeEvent",
    "Counted",
    "Created",
    "Event",
    "ExcludedRows",
    "Failed",
    "Journal",
    "MixtureSource",
    "Prepared",
    "creation",
    "decode_events",
    "encode_event",
    "mixture_sources",
]
