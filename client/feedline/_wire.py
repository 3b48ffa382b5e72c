"""The constants and the framing of replies that client and server share, beyond the proto."""

import hashlib
import json
import os
import platform
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from feedline.errors import InvalidError
from feedline.v1 import feedline_pb2 as pb

SERVICE = "feedline.v1.Feed"
IGNORED = -100
"""The label that a loss passes over."""
FIELDS = ("input_ids", "labels", "position_ids", "attention_mask")
ANSWERS = "answers"
"""The feature of reading `labels` and `token_type_ids` from a frame's Arrow columns."""
SHAPES = "shapes"
"""The feature of following changes of `batch_size` and `seq_len`, within `Open.limits`."""
FEATURES = (ANSWERS, SHAPES)
"""What this client lists in `Open.features`."""
LONGEST_REASON = 300
"""The most characters in the `reason` of `ShapeLimits`."""
MOST_WORKERS = 256
"""The most threads that run a loader's transform, which bounds `Progress.steps_ahead`."""
PADDED = {b"feedline": b"padded"}
"""The metadata of an Arrow column whose lists have one length within a step."""

_PAYLOAD_FIRST = b"\x70\x01\x7a"
_PREFIX_BYTES = 8


def payload_prefix(size: int) -> bytes:
    """Return the bytes that go before a payload of this size: see `ReadReply` in the proto."""
    groups = [size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
    return _PAYLOAD_FIRST + bytes([*groups, size >> 28])


def split_reply(data: bytes) -> tuple[pb.ReadReply, memoryview]:
    """Parse a reply, leaving its payload where it is."""
    if not data.startswith(_PAYLOAD_FIRST):
        reply = pb.ReadReply.FromString(data)
        return reply, memoryview(reply.payload)
    length = data[len(_PAYLOAD_FIRST) : _PREFIX_BYTES]
    end = _PREFIX_BYTES + sum((group & 0x7F) << 7 * place for place, group in enumerate(length))
    return pb.ReadReply.FromString(data[end:]), memoryview(data)[_PREFIX_BYTES:end]


@cache
def machine_id() -> str:
    """Return what all processes of one machine have in common, in containers too."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text().strip() if boot_id.exists() else platform.node()


def hash_vocabulary(vocabulary: Mapping[str, int]) -> str:
    """Return the hash of a tokenizer's `get_vocab()`: see `Opened` in the proto."""
    return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()


def to_json(value: object) -> str:
    """Write a spec or a change, taking paths and the numbers of NumPy and torch as they come."""
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"This cannot be sent as JSON: {error}.") from None


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
