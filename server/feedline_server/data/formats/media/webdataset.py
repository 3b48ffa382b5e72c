"""WebDataset: a tar in which neighbouring members with one key make a sample.

It is read as a stream, and nothing is unpacked: a member's name is only ever text.
"""

import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

from feedline_server.data.formats.base import Chunk, InputFile, ReadOptions
from feedline_server.data.formats.compression import decompressed, open_input
from feedline_server.data.formats.encoding import is_unicode
from feedline_server.data.formats.jsonl import too_deep
from feedline_server.data.formats.limits import MAX_COLUMNS, MAX_RECORD, TOO_DEEP
from feedline_server.data.formats.media.records import Record, in_chunks, left_out
from feedline_server.errors import DataError

KEY = "__key__"
_NAME = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<suffix>[^/]+)", re.DOTALL)
_NOT_DATA = re.compile(
    r"__[^/]*__(/.*)?|(.*/)?((readme|licen[cs]e)\.(md|rst|txt)|thumbs\.db|desktop\.ini)",
    re.IGNORECASE,
)
_MOST_PADDING = 1 << 20
"""Zeros after the last member. More are what an unfinished download leaves."""


class _Member(NamedTuple):
    key: str
    suffix: str
    header: tarfile.TarInfo
    tar: tarfile.TarFile


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except (tarfile.HeaderError, ValueError) as error:
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from error


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    samples = _Samples(file, options)
    try:
        with open_input(file) as raw:
            for chunk in in_chunks(file, samples.records(raw)):
                chunk.findings.warnings.update(samples.warnings())
                yield replace(chunk, unread=[s for s in samples.counts if s not in chunk.columns])
    except tarfile.TarError as error:
        raise DataError(
            f"{file.name} is cut short, damaged or not a tar ({error}). Copy or write it again."
        ) from error
    yield left_out(file, samples.bad)


def _members(stream: BinaryIO) -> Iterator[_Member]:
    """As in the `webdataset` package, the key ends at the first dot of the base name."""
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader, encoding="utf-8") as tar:
        while header := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            name = _NAME.fullmatch(header.name)
            if name and not header.isdir() and not _NOT_DATA.fullmatch(header.name):
                yield _Member(name["key"], name["suffix"].lower(), header, tar)
        rest = tar.fileobj.read(_MOST_PADDING + tarfile.RECORDSIZE)
        if rest.strip(b"\0") or not tarfile.BLOCKSIZE <= len(rest) <= _MOST_PADDING:
            raise tarfile.ReadError(f"no proper end at byte {tar.offset:,}")


class _Samples:
    """Makes records of one tar's members, and counts what it meets."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self._kept = 0
        self.bad = 0
        self.counts: dict[str, int] = {}
        """How many samples have each suffix."""

    def records(self, raw: BinaryIO) -> Iterator[Record]:
        seen: set[str] = set()
        samples = groupby(_members(decompressed(self._file, raw)), lambda member: member.key)
        for row, (key, members) in enumerate(samples):
            if key in seen:
                raise DataError(
                    f"{self._file.name}: the members of the sample {key!r} are not next to each "
                    "other, or two samples have that key. Write it again with `tar --sort=name`."
                )
            seen.add(key)
            try:
                values, size = self._sample(key, members)
            except ValueError as cause:
                if not self._options.skip_bad:
                    raise DataError(
                        f"{self._file.name}: {cause} Or set `on_bad_record: skip`."
                    ) from None
                self.bad += 1
            else:
                yield Record(row, values, size, raw.tell())

    def warnings(self) -> Iterator[str]:
        for suffix, count in self.counts.items():
            if count < self._kept and self._is_wanted(suffix):
                yield (
                    f"Some samples of a tar have no member .{suffix}, so that column is null in "
                    "them. If they should have one, write the tar again."
                )

    def _is_wanted(self, suffix: str) -> bool:
        return self._options.columns is None or self._options.uses(suffix)

    def _sample(self, key: str, members: Iterator[_Member]) -> tuple[dict[str, Any], int]:
        """Raises ValueError for a bad record."""
        values: dict[str, Any] = {KEY: key}
        size = 0
        for _, suffix, header, tar in members:
            if suffix in values:
                raise ValueError(f"the member {header.name!r} appears twice. Remove one.")
            _check(header)
            values[suffix] = None
            if self._is_wanted(suffix):
                if (size := size + header.size) > MAX_RECORD:
                    raise ValueError(
                        f"the sample {key!r} is over the limit of {MAX_RECORD >> 20} MiB. Split it."
                    )
                content = tar.extractfile(header).read()  # type: ignore[union-attr]
                values[suffix] = _decoded(header.name, content, self._options.encoding)
        self._count([suffix for suffix in values if suffix != KEY])
        return {name: v for name, v in values.items() if name == KEY or self._is_wanted(name)}, size

    def _count(self, suffixes: list[str]) -> None:
        self._kept += 1
        self.counts |= {suffix: self.counts.get(suffix, 0) + 1 for suffix in suffixes}
        if len(self.counts) > MAX_COLUMNS:
            raise DataError(
                f"{self._file.name} has more than the limit of {MAX_COLUMNS:,} suffixes, such as "
                f"{suffixes[0]!r}. A key ends at the first dot, so name the members without others."
            )


def _check(header: tarfile.TarInfo) -> None:
    if not is_unicode(header.name):
        raise ValueError(f"the name of the member {header.name!r} is not UTF-8. Rename it.")
    if not header.isreg():
        raise ValueError(
            f"the member {header.name!r} is a link or a device, and holds no data. Write the tar "
            "again with `tar --dereference --hard-dereference`."
        )


def _decoded(name: str, content: bytes, encoding: str | None) -> Any:
    kind = name.rpartition(".")[2].lower()
    if kind not in ("txt", "cls", "json"):
        return content
    try:
        text = content.decode(encoding or "utf-8").removeprefix("\ufeff")
        value = text if kind == "txt" else int(text) if kind == "cls" else json.loads(text)
    except UnicodeError:
        cause = "its text is in another encoding. Set `encoding`, such as windows-1252."
    except RecursionError:
        cause = TOO_DEEP
    except ValueError as error:
        expected = "a class's number" if kind == "cls" else f"valid JSON ({error})"
        cause = f"{text!r:.40} is not {expected}. Correct it."
    else:
        if not too_deep({kind: value}):
            return value
        cause = TOO_DEEP
    raise ValueError(f"in the member {name!r}, {cause}")
