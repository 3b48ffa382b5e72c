"""Warnings for records that their mode cuts in a way that may surprise."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import decode_schema
from feedline_server.data.cache.shard_files import MASK, SERVED_AS, ShardReader, lengths_of
from feedline_server.data.packing.segments import PackingConfig
from feedline_server.data.prepare.batch_schema import served_schema

_ANSWERS_CUT = (
    "`mode: pack` cuts wherever a row is full, so some answers are trained without their "
    "question. Use `mode: binpack`, which keeps each record whole."
)
_COLUMNS_REPEATED = (
    "Documents longer than {limit:,} tokens are split, and each piece repeats the record's "
    "`columns`. Set `overlong` to truncate or drop, or name a column to train on as `target` or "
    "`label`."
)


def has_masks(cache: Cache, shards: Sequence[str]) -> bool:
    """Tell whether some shards have tokens that are not to be labels."""
    return any(MASK in decode_schema(cache.meta("shards", key)["schema"]).names for key in shards)


def cut_warnings(cache: Cache, shards: Sequence[str], packing: PackingConfig) -> list[str]:
    """Return the warnings about how the documents of some shards are cut."""
    if packing.mode.cuts_across_rows and has_masks(cache, shards):
        return [_ANSWERS_CUT]
    if packing.mode.is_ragged and packing.overlong == "split":
        limit = packing.limits[-1]
        if any(_has_columns(cache, key) and _longest(cache.root, key) > limit for key in shards):
            return [_COLUMNS_REPEATED.format(limit=limit)]
    return []


def _has_columns(cache: Cache, shard: str) -> bool:
    return bool(served_schema(cache.meta("shards", shard)).names - SERVED_AS.keys())


@lru_cache(maxsize=4096)  # The parts of an expanded source share their shards.
def _longest(root: Path, shard: str) -> int:
    parts = ShardReader(Cache(root), [shard])
    return max((int(lengths_of(part).max()) for *_, part in parts), default=0)
