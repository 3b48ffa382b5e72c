"""Finding this process's data-parallel rank."""

import os
import sys

from feedline._checks import whole_number
from feedline.errors import InvalidError


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the data-parallel position: as given, or torch.distributed's, or the environment's."""
    found = rank_in_group() or (_from_environment("RANK"), _from_environment("WORLD_SIZE"))
    rank = found[0] if rank is None else rank
    world_size = found[1] if world_size is None else world_size
    world_size = whole_number("world_size", 1 if world_size is None else world_size, 1, 1 << 20)
    if rank is None and world_size > 1:
        raise InvalidError(f"world_size is {world_size}, but no rank is given. Pass rank= too.")
    rank = whole_number(f"With a world_size of {world_size}, rank", rank or 0, 0, world_size - 1)
    return rank, world_size


def rank_in_group() -> tuple[int, int] | None:
    """Return torch.distributed's rank and world size, if it has been initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise InvalidError(f"The environment's {name} is {text!r}. Set it to a whole number.")
    return int(text) if text else None
