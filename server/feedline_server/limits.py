"""Bounds on what can be asked of a server, so that a slip is refused before it takes the memory."""

import re

import numpy as np

from feedline_server.errors import Invalid, TooLarge

MAX_REQUEST = 16 << 20
MAX_EXPORT = 256 << 20
MAX_NESTING = 32
MAX_VALUES = 1_000_000
"""In all the lists and mappings of a request, but for an export."""
MAX_SOURCES = 10_000
MAX_BATCH_BYTES = 1 << 30
"""Of one rank's rows of a step, as they are sent."""
MAX_STEP_TOKENS = MAX_BATCH_BYTES // 4
DEFAULT_MAX_READERS = 8192

_ESCAPES = re.compile(rb"\\.", re.DOTALL)
_ALL_ELSE = bytes(set(range(256)) - set(b'"[]{},'))


def check_json(text: bytes, most_values: int = MAX_VALUES) -> None:
    """Refuse JSON that is nested too deeply or has too many values, without parsing it."""
    marks = np.frombuffer(_ESCAPES.sub(b"", text).translate(None, _ALL_ELSE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    brackets = marks[marks != ord(",")]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise Invalid(f"The request is nested deeper than the limit of {MAX_NESTING} levels.")
    if len(marks) - len(brackets) + np.count_nonzero(opens) > most_values:
        raise TooLarge(
            f"The request has more than the limit of {most_values:,} values. Name files by a "
            "folder or a glob, and values to leave out by `not_in_file`."
        )


def check_source_count(count: int) -> None:
    """Refuse a mixture of too many sources."""
    if count > MAX_SOURCES:
        raise Invalid(
            f"{count:,} sources are over the limit of {MAX_SOURCES:,} for a job. "
            "Give one source several files."
        )


def check_step_tokens(tokens: int, step: int) -> None:
    """Refuse a shape that a change gives to the steps from one on."""
    if tokens > MAX_STEP_TOKENS:
        raise Invalid(
            f"From step {step} on, a step would have {tokens:,} tokens, and the limit is "
            f"{MAX_STEP_TOKENS:,}. Use a smaller `batch_size` or `seq_len`."
        )


def check_batch_bytes(size: int) -> None:
    """Refuse one rank's rows of a step if they are too large to send."""
    if size > MAX_BATCH_BYTES:
        raise TooLarge(
            f"A rank's batch would take about {size >> 20:,} MiB, and the limit is "
            f"{MAX_BATCH_BYTES >> 20:,} MiB. Use a smaller batch_size, more ranks or fewer fields."
        )
