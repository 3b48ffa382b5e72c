"""Shuffling without a table.

A stored permutation grows with the source, and a library's random stream may change between
versions. A keyed Feistel network has neither fault: it maps any index to its place in constant
time and memory, with integer arithmetic alone.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Words = NDArray[np.uint64]
_Network = Callable[[Words, Words, Words], Words]

_ROUNDS = 6
_HALF = np.uint64(32)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(maxsize=1 << 16)
def derive_key(*parts: int | str) -> int:
    """Return a 64-bit key for one use of a seed."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def scramble(keys: Words, numbers: Ints) -> Words:
    """Hash each number under its key."""
    return _mix(_mix(numbers.astype(np.uint64) * _STRIDE) ^ keys)


def permute(indices: Ints, sizes: Ints, keys: Words) -> Ints:
    """Return where each index lands in its own permutation of `range(size)`.

    One size or one key may stand for all.
    """
    return _walk(_feistel, indices, sizes, keys)


def unpermute(places: Ints, sizes: Ints, keys: Words) -> Ints:
    """Return the index that `permute` takes to each place."""
    return _walk(_inverse_feistel, places, sizes, keys)


def _walk(network: _Network, indices: Ints, sizes: Ints, keys: Words) -> Ints:
    """The network's domain is a little larger than the size: walk the cycle until it comes back."""
    limits = sizes.astype(np.uint64)
    places = network(indices.astype(np.uint64), limits, keys)
    outside = np.flatnonzero(places >= limits)
    limits, keys = np.broadcast_to(limits, places.shape), np.broadcast_to(keys, places.shape)
    while outside.size:
        places[outside] = network(places[outside], limits[outside], keys[outside])
        outside = outside[places[outside] >= limits[outside]]
    return places.astype(np.int64)


def _feistel(values: Words, sizes: Words, keys: Words) -> Words:
    """Permute a near-square grid that covers each size, by shifting rows and columns in turn."""
    height, width = _grid(sizes)
    row, column = np.divmod(values, width)
    for key in _round_keys(keys):
        row = _wrap(row + _below(_mix(column ^ key), height), height)
        column = _wrap(column + _below(_mix(row ^ ~key), width), width)
    return row * width + column


def _inverse_feistel(values: Words, sizes: Words, keys: Words) -> Words:
    height, width = _grid(sizes)
    row, column = np.divmod(values, width)
    for key in reversed(_round_keys(keys)):
        column = _wrap(column + width - _below(_mix(row ^ ~key), width), width)
        row = _wrap(row + height - _below(_mix(column ^ key), height), height)
    return row * width + column


def _grid(sizes: Words) -> tuple[Words, Words]:
    # IEEE 754 rounds a square root correctly, so every machine finds the same grid.
    height = np.sqrt(sizes).astype(np.uint64) + np.uint64(1)
    return height, (sizes - np.uint64(1)) // height + np.uint64(1)


def _round_keys(keys: Words) -> list[Words]:
    return [keys := keys * _MULTIPLIERS[0] + _STRIDE for _ in range(_ROUNDS // 2)]


def _below(noise: Words, modulus: Words) -> Words:
    return (noise >> _HALF) * modulus >> _HALF


def _wrap(total: Words, modulus: Words) -> Words:
    wrapped: Words = np.minimum(total, total - modulus)  # It wraps around unless it is due.
    return wrapped


def _mix(words: Words) -> Words:
    for multiplier in _MULTIPLIERS:
        words = (words ^ (words >> _HALF)) * multiplier
    return words ^ (words >> _HALF)
