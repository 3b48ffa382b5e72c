"""Spreading readers over replicas again, after a restart or once one has been added.

Now and then a reader compares its replica with one other, chosen at random, and moves if that one
has clearly fewer readers. So nobody moves once they are even, and a replica that is down, frozen or
refuses the job costs a reader nothing: it asks before it gives up its stream.
"""

import random
from contextlib import suppress

import grpc

from feedline._rpc.channel import Calls, FailoverChannel
from feedline.v1 import feedline_pb2 as pb

MEAN_INTERVAL = 30.0
_COMPARISONS_PER_SECOND = 32
"""The most that all the ranks of a run make together."""
_TOLERANCE = 0.1
_TIMEOUT = 10.0


def interval(world_size: int) -> float:
    """Return the seconds until a reader's next comparison. Ranks that began together differ."""
    mean = max(MEAN_INTERVAL, world_size / _COMPARISONS_PER_SECOND)
    return mean * random.SystemRandom().uniform(0.5, 1.5)


def less_busy(channel: FailoverChannel, current: Calls, request: pb.Open) -> Calls | None:
    """Return an open connection to a replica that is worth moving to, if the one asked is."""
    other = channel.open_another(current)
    # A server of release 0.1.0 lacks the call. ValueError: the current connection has been closed.
    with suppress(grpc.RpcError, ValueError):
        there, here = _load(other, request), _load(current, request)
        if not there.full and here.readers - there.readers > max(1, _TOLERANCE * here.readers):
            return other
    other.close()
    return None


def _load(calls: Calls, request: pb.Open) -> pb.Load:
    (reply,) = calls.ask("GetLoad", request.SerializeToString(), _TIMEOUT)
    return pb.Load.FromString(reply)
