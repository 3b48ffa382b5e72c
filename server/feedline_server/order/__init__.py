"""Which sample fills which row of which step: a pure function of a job's settings and changes.

Nothing here does I/O, reads a clock or uses a library's random stream, and all of it gives any step
without replaying those before. Start with `Timeline` in `timeline.py`, which divides a job into
phases. A `Phase` picks each row's source with a `Mixture`, and its sample with `shuffle.permute`.
A source that is repacked, has grown or has lost records goes by its `SourceOrder`.
Under `balance`, `balanced_order` then moves the rows within each step.
"""

from feedline_server.order.balance import balanced_order
from feedline_server.order.catalog import Binning, OrderConfig
from feedline_server.order.draws.source_order import SourceOrder
from feedline_server.order.epochs import Epoch, EpochSchedule, Rescheduling, Shape
from feedline_server.order.evaluation import EvalOrder
from feedline_server.order.mixture_spec import STREAMED, Change, MixtureSpec, Partition, Source
from feedline_server.order.phase import Draws, Phase
from feedline_server.order.sampler_state import SamplerState
from feedline_server.order.shard_shuffle import WINDOW, Revision, ShardShuffle, Window
from feedline_server.order.shuffle import derive_key
from feedline_server.order.timeline import FOREVER, SnapshotStore, Timeline
from feedline_server.order.versions import ORDER_VERSION, ORDERS

__all__ = [
    "FOREVER",
    "ORDERS",
    "ORDER_VERSION",
    "STREAMED",
    "WINDOW",
    "Binning",
    "Change",
    "Draws",
    "Epoch",
    "EpochSchedule",
    "EvalOrder",
    "MixtureSpec",
    "OrderConfig",
    "Partition",
    "Phase",
    "Rescheduling",
    "Revision",
    "SamplerState",
    "Shape",
    "ShardShuffle",
    "SnapshotStore",
    "Source",
    "SourceOrder",
    "Timeline",
    "Window",
    "balanced_order",
    "derive_key",
]
