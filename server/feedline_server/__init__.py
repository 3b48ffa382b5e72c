"""Feedline's server. Run it with `feedline serve`, or inside a program with `embedded`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feedline_server.embedding import embedded

__all__ = ["embedded"]


def __getattr__(name: str) -> object:
    # On demand, so that preparation's workers and the command line load no web server.
    if name != "embedded":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from feedline_server.embedding import embedded

    return embedded
