"""Writing to the terminal. What users wrote stays text: it is neither markup nor a control code."""

import re

from rich.console import Console

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object) -> str:
    """Return text with its control characters spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def complain(message: str) -> None:
    """Print an error."""
    err.print(f"error: {plain(message)}")
