"""Telling which processes were launched together."""

import hashlib
import os
import sys
from collections import Counter

from feedline.errors import InvalidError

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_calls: Counter[int] = Counter()


def next_shared_name(rank: int, world_size: int) -> str | None:
    """Return a name that every rank gets from its own n-th call, or None outside a launch."""
    if world_size == 1:
        return None
    if os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE")):
        raise InvalidError(
            "load() serves the ranks of one machine, and this launch has several. Start a server "
            "with `feedline serve`, and give its address to feedline.Loader."
        )
    distributed = sys.modules.get("torch.distributed")
    if "MASTER_PORT" in os.environ:
        launch: object = [os.environ.get(name) for name in _VARIABLES]
    elif distributed and distributed.is_available() and distributed.is_initialized():
        launch = os.getppid()
    else:
        return None
    _calls[rank] += 1
    return hashlib.sha256(repr((launch, _calls[rank])).encode()).hexdigest()[:32]
