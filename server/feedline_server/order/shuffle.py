"""Shuffling without a table.

A stored permutation grows with the source, and a library's random stream may change between
versions. A keyed Feistel network has neither fault: it maps any index to its place in constant
time and memory, with integer arithmetic alone.
"""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Words = NDArray[np.uint64]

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
    """Return where each index lands in its own permutation of `range(size)`."""
    limits = sizes.astype(np.uint64)
    places = _feistel(indices.astype(np.uint64), limits, keys)
    # The network's domain is a little larger than the size: walk the cycle until it comes back.
    outside = np.flatnonzero(places >= limits)
    while outside.size:
        places[outside] = _feistel(places[outside], limits[outside], keys[outside])
        outside = outside[places[outside] >= limits[outside]]
    return places.astype(np.int64)


def _feistel(values: Words, sizes: Words, keys: Words) -> Words:
    """Permute a near-square grid that covers each size, by shifting rows and columns in turn."""
    # IEEE 754 rounds a square root correctly, so every machine finds the same grid.
    height = np.sqrt(sizes).astype(np.uint64) + np.uint64(1)
    width = (sizes - np.uint64(1)) // height + np.uint64(1)
    row, column = np.divmod(values, width)
    for _ in range(_ROUNDS // 2):
        keys = keys * _MULTIPLIERS[0] + _STRIDE
        row = _shift(row, _mix(column ^ keys), height)
        column = _shift(column, _mix(row ^ ~keys), width)
    return row * width + column


def _shift(values: Words, noise: Words, modulus: Words) -> Words:
    total = values + ((noise >> _HALF) * modulus >> _HALF)
    return np.minimum(total, total - modulus)  # The subtraction wraps around unless it is due.


def _mix(words: Words) -> Words:
    for multiplier in _MULTIPLIERS:
        words = (words ^ (words >> _HALF)) * multiplier
    return words ^ (words >> _HALF)
