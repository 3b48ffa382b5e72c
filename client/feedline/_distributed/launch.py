"""Telling which processes were launched together."""

import hashlib
import os
import platform
from collections import Counter
from typing import NamedTuple

from feedline._distributed.rank import find_rank, rank_in_group
from feedline.errors import InvalidError

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_calls: Counter[object] = Counter()


class SharedName(NamedTuple):
    """A name that every rank of a launch gets from its own n-th call. None if it has no peers."""

    text: str | None
    is_early: bool = False
    """Whether this process had no rank yet. Lightning starts its other processes only in fit()."""

    @classmethod
    def next(cls, rank: int | None, world_size: int | None) -> "SharedName":
        """Return the next name, for a rank and a world size as the caller was given them."""
        if world_size == 1:
            return cls(None)
        if not ("RANK" in os.environ or rank_in_group()):
            first = os.getpid() if os.environ.get("LOCAL_RANK", "0") == "0" else os.getppid()
            return cls(_numbered(("before", first, world_size), rank), is_early=True)
        rank, world_size = find_rank(rank, world_size)
        if world_size == 1:
            return cls(None)
        if os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE")):
            raise InvalidError(
                "load() serves the ranks of one machine, and this launch has several. Start a "
                "server with `feedline serve`, and give its address to feedline.Loader."
            )
        if "MASTER_PORT" in os.environ:
            return cls(_numbered(tuple(map(os.environ.get, _VARIABLES)), rank))
        return cls(_numbered(os.getppid(), rank) if rank_in_group() else None)

    @property
    def is_on_all_ranks(self) -> bool:
        """Whether the other ranks have it too. Ask once they have been launched."""
        if self.is_early:
            return "LOCAL_RANK" in os.environ and os.environ.get("NODE_RANK", "0") == "0"
        return self.text is not None


def _numbered(launch: object, rank: int | None) -> str:
    _calls[launch, rank] += 1
    named = platform.node(), launch, _calls[launch, rank]
    return hashlib.sha256(repr(named).encode()).hexdigest()[:32]
