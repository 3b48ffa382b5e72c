"""Mounts FOLDER at MOUNT through FUSE, and adds 1 ms to each read, as a network would."""

import os
import sys
import time
from typing import Any

import mfusepy

DELAY = 0.001
_STATUS = "st_mode", "st_size", "st_nlink", "st_uid", "st_gid"


class Delayed(mfusepy.Operations):
    """A folder that can only be read."""

    use_ns = True

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def init_with_config(self, connection: Any, _: Any) -> None:
        """By default FUSE has only 12 requests under way, where NFS has hundreds."""
        connection.max_background = connection.congestion_threshold = 64

    def getattr(self, path: str, _: int | None = None) -> dict[str, int]:
        status = os.lstat(self._folder + path)
        return {name: getattr(status, name) for name in _STATUS} | {"st_mtime": status.st_mtime_ns}

    def readdir(self, path: str, _: int) -> list[str]:
        return os.listdir(self._folder + path)  # noqa: PTH208

    def open(self, path: str, _: int) -> int:
        descriptor = os.open(self._folder + path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor

    def read(self, _: str, size: int, offset: int, descriptor: int) -> bytes:
        time.sleep(DELAY)
        return os.pread(descriptor, size, offset)

    def release(self, _: str, descriptor: int) -> int:
        os.close(descriptor)
        return 0


if __name__ == "__main__":
    folder, mount = sys.argv[1:]
    options = {"kernel_cache": True, "max_threads": 64, "max_idle_threads": 64}
    mfusepy.FUSE(Delayed(folder), mount, foreground=True, ro=True, **options)
