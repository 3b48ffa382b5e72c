"""The one place where an input file is opened, and where it is decompressed."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from feedline_server.data.formats.base import InputFile
from feedline_server.data.formats.limits import FREE_EXPANSION, MAX_EXPANSION
from feedline_server.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://git-lfs\S+\s+(ext-.*\s+)*oid sha256:")
_LARGEST_POINTER = 1024
_BLOCK = 16 << 10
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # zstd --long=31
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda: zstd.ZstdDecompressor(None, _LONG_WINDOW),
}


def open_input(file: InputFile) -> BinaryIO:
    """The file's bytes as they are stored. The stream can seek."""
    return file.path.open("rb")


def refuse_pointer(file: InputFile) -> None:
    """Raise if a file is the few lines that a clone holds in place of the data."""
    if file.size > _LARGEST_POINTER:
        return
    with open_input(file) as raw:
        if _LFS_POINTER.match(raw.read(_LARGEST_POINTER)):
            raise DataError(
                f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull` in its "
                "repository, or download the file itself."
            )


def decompressed(file: InputFile, raw: BinaryIO) -> BinaryIO:
    """The content of `raw`, whose first bytes tell how it is compressed."""
    head = raw.read(16)
    raw.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return io.BufferedReader(_Guarded(file, raw, gzip.GzipFile(fileobj=raw).read1))
    for magic, start in _DECOMPRESSORS.items():
        if re.match(magic, head):
            return io.BufferedReader(_Guarded(file, raw, _Frames(raw, start).read))
    if file.name.lower().endswith(COMPRESSED):
        raise DataError(
            f"{file.name} is cut short, or is not compressed as its name says. "
            "Copy it again, or rename it."
        )
    return raw


class _Frames:
    """Compressed frames end to end. The stock readers take a damaged frame for the file's end."""

    def __init__(self, raw: BinaryIO, start: Callable[[], Any]) -> None:
        self._raw, self._start = raw, start
        self._frame = start()

    def read(self, size: int) -> bytes:
        while True:
            block = b""
            if self._frame.eof:
                if not (block := self._after_padding(self._frame.unused_data)):
                    return b""
                self._frame = self._start()
            elif self._frame.needs_input and not (block := self._raw.read(_BLOCK)):
                raise EOFError("it ends in the middle of a frame")
            if content := self._frame.decompress(block, size):
                return bytes(content)

    def _after_padding(self, block: bytes) -> bytes:
        while not (rest := block.lstrip(b"\0")) and (block := self._raw.read(_BLOCK)):
            pass
        return rest


class _Guarded(io.RawIOBase):
    """Names the file when it is damaged, and stops one that expands without measure."""

    def __init__(self, file: InputFile, raw: BinaryIO, read: Callable[[int], bytes]) -> None:
        self._name, self._raw, self._read = file.name, raw, read
        self._given = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = self._read(len(buffer))
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise DataError(
                f"{self._name} is cut short or damaged ({error}). Copy or compress it again."
            ) from error
        self._given += len(block)
        if self._given > FREE_EXPANSION + MAX_EXPANSION * self._raw.tell():
            raise DataError(
                f"{self._name} expands to more than the limit of {MAX_EXPANSION} times its size. "
                "If that is as it should be, decompress it first."
            )
        buffer[: len(block)] = block
        return len(block)
