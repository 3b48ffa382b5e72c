"""A folder for a store that lasts only while some process uses it.

Each user of a folder holds a shared lock on it, which dies with the process. So the last to leave
removes the folder, and whoever comes next removes those that killed processes have left.
"""

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from feedline import FeedlineError
from feedline_server.store.aliases import remove_folder

STORE = "state.db"
_MIRRORS = "mirrors"
"""A link to where the store's mirrors are. They would keep its entries from being pruned."""


@contextmanager
def temporary_folder(cache: Path, name: str | None = None) -> Iterator[Path]:
    """Yield a folder for a store that uses this cache. Processes that give one name share it."""
    root = _own_root()
    folder = root / (name or uuid.uuid4().hex)
    with ExitStack() as stack:
        stack.callback(_remove_unused, root)
        _remove_unused(root)
        with _locked(root, fcntl.LOCK_EX):
            folder.mkdir(exist_ok=True)
            stack.enter_context(_locked(folder, fcntl.LOCK_SH))
            with suppress(FileExistsError):
                (folder / _MIRRORS).symlink_to(cache.absolute() / "jobs")
        yield folder


def _own_root() -> Path:
    root = Path(tempfile.gettempdir()).resolve() / f"feedline-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise FeedlineError(f"{root} belongs to another user. Set TMPDIR to a folder of your own.")
    return root


def _remove_unused(root: Path) -> None:
    with suppress(FileNotFoundError), _locked(root, fcntl.LOCK_EX):
        for folder in root.iterdir():
            with suppress(BlockingIOError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                remove_folder(str(folder / STORE), folder / _MIRRORS)
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Or a forked child would go on holding it.
    finally:
        os.close(descriptor)
