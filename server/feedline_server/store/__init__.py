"""Where jobs outlive the server: one small protocol, with Redis and SQLite behind it.

A store knows nothing of jobs but their shape. Start with `Store` in `protocol.py`.
"""

from __future__ import annotations

import os

from feedline_server.errors import StoreError, StoreUnavailable
from feedline_server.store.protocol import Store, StoredJob
from feedline_server.store.sqlite import SqliteStore

__all__ = ["Store", "StoredJob", "open_store"]


def open_store(url_or_path: str | os.PathLike[str]) -> Store:
    """Open Redis at a URL, or SQLite at a path.

    Raises `StoreError` for a store that can never work. One that is only out of reach opens all
    the same, and its calls raise `StoreUnavailable` until it is back.
    """
    location = os.fspath(url_or_path)
    if "://" in location:
        from feedline_server.store.redis import RedisStore  # Slow to import, and not always needed.

        store: Store = RedisStore(location)
    else:
        store = SqliteStore(location)
    try:
        store.ping()
    except StoreUnavailable:
        pass
    except StoreError:
        store.close()
        raise
    return store
