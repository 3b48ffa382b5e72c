"""Wording for error messages."""

import difflib
import os
from collections.abc import Collection, Iterable

from feedline_server.errors import Invalid


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    names, most = list(by_lower.values()), 30
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"Choose from: {', '.join(names[:most]) or 'nothing'}{more}."


def quote_names(names: Iterable[str], most: int = 8) -> str:
    """Quote some names for a message."""
    quoted = [repr(name) for name in sorted(names)]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def which_file(written: str, paths: Collection[str]) -> str:
    """Return the one of a source's paths that is as written, or that ends so."""
    if written in paths:
        return written
    ending = "/" + os.path.normpath(written)
    matches = [path for path in paths if path.endswith(ending)]
    if len(matches) > 1:
        raise Invalid(f"{written!r} may be any of {quote_names(matches, 3)}. Give the whole path.")
    if not matches:
        raise Invalid(
            f"the source has no file {written[:1000]!r}. Give its path as `inspect` shows it, such "
            f"as {min(paths, default='')!r}."
        )
    return matches[0]
