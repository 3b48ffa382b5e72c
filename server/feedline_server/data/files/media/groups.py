"""Making groups of files, so that a task and a cache entry each hold about a thousand.

Whether a group ends after a file depends on that file's path and size alone. So every machine
makes the same groups, and a file that is added or removed changes only its own.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from feedline_server.data.files.media import labels, metadata
from feedline_server.data.files.media.labels import composed
from feedline_server.data.formats import InputFile, is_media
from feedline_server.data.formats.encoding import is_unicode
from feedline_server.data.formats.limits import MAX_RECORD
from feedline_server.errors import DataError
from feedline_server.spec.source import SourceSpec
from feedline_server.util.hashing import json_hash

GROUP_FILES, GROUP_BYTES = 1024, 128 << 20
"""What a group holds on average, if the other does not end it first. Stored jobs rest on both."""
MAX_CLASSES = 25_000
_GROUP_NAME = re.compile(r"(.*/)group-\d{5,}", re.DOTALL)


class _Record(NamedTuple):
    file: InputFile
    columns: dict[str, Any]


def folder_of(name: str) -> str | None:
    """Return the folder of a group, with its closing slash. None if the name is no group's."""
    match = _GROUP_NAME.fullmatch(name)
    return match and match[1]


def grouped(
    files: Sequence[InputFile], spec: SourceSpec, patterns: Mapping[str, str]
) -> list[InputFile]:
    """Return a listing as groups. `patterns` has the full form of each item of `path`."""
    _check(files, spec)
    folders: dict[str, set[str]] = {}
    for file in files:
        folders.setdefault(file.pattern, set()).add(_parent(file.name))
    roots = [_shared([patterns[pattern], *each]) for pattern, each in folders.items()]
    if not spec.hub:  # which has chosen a split
        for root, each in zip(roots, folders.values(), strict=True):
            labels.refuse_splits(root, each)
    found = _Folder(_shared(roots), spec)
    records = sorted(found.records(files), key=_mixed if spec.streaming else _by_path)
    if not records:
        raise DataError(f"{found.root} has no usable file. Correct `path`, or its metadata.")
    runs = enumerate(_runs(records))
    first, *others = (_group(found.root, n, run, 0 if n else found.bad) for n, run in runs)
    classes = _classes(records)
    warnings = *found.warnings, *labels.spelling_warnings(classes)
    return [replace(first, warnings=warnings, classes=classes), *others]


def _classes(records: Iterable[_Record]) -> tuple[str, ...]:
    names = {label for each in records if isinstance(label := each.columns.get("label"), str)}
    return tuple(sorted(names - {""})) if len(names) <= MAX_CLASSES else ()


def _check(files: Sequence[InputFile], spec: SourceSpec) -> None:
    if spec.expand == "file":
        raise DataError(
            "`expand: file` would make a source of each image or recording. For one of each "
            "class, use `expand: {column: label}`."
        )
    if len({file.is_remote for file in files}) > 1:
        raise DataError("`path` names both local and remote media files. Make two sources of them.")
    for file in files:
        if not is_unicode(file.name):
            raise DataError(f"The name {file.name!r} is not UTF-8. Rename the file or its folder.")
        if file.format != "files" and not metadata.is_metadata(file.name):
            media = next(each for each in files if each.format == "files")
            raise DataError(
                f"{file.name} lies among media files, such as {media.name}. To read only those, "
                "set `format: files`. To read the others, give `path` a glob such as folder/*"
                f"{Path(file.name).suffix}."
            )


@dataclass
class _Folder:
    """Finds the columns of the files below `root`, and notes what is amiss."""

    root: str
    spec: SourceSpec
    bad: int = 0
    warnings: list[str] = field(default_factory=list)

    def records(self, files: Sequence[InputFile]) -> Iterator[_Record]:
        tables = [file for file in files if metadata.is_metadata(file.name)]
        others = [file for file in files if not metadata.is_metadata(file.name)]
        media = [file for file in others if is_media(file.name)]
        found = (
            self._described(tables, others, media) if tables else self._labelled(media or others)
        )
        known = {file.name for file in media} | {file.name for file, _ in found}
        if passed := [file.name for file in others if file.name not in known]:
            self.warnings.append(
                f"{len(passed):,} file(s), such as {min(passed)}, are not images, audio or video, "
                "and are passed over. To read them, name them in a metadata.csv, or alone with a "
                "glob."
            )
        for file, columns in found:
            if not file.size:
                self._reject(f"{file.name} is empty. Copy it again, or remove it.")
            elif file.size > MAX_RECORD:
                self._reject(f"{file.name} is over the limit of {MAX_RECORD >> 20} MiB. Split it.")
            else:
                yield _Record(file, {"path": file.name.removeprefix(f"{self.root}/"), **columns})

    def _labelled(self, files: Sequence[InputFile]) -> list[_Record]:
        label = {folder: labels.label_of(folder) for folder in {_parent(f.name) for f in files}}
        if self.spec.hub and self.root in label:  # The top of a repository has no name.
            label[self.root] = ""
        if self.spec.columns is None or "label" in self.spec.columns:
            self.warnings += labels.label_warnings(label)
        return [_Record(file, {"label": label[_parent(file.name)] or None}) for file in files]

    def _described(
        self, tables: Sequence[InputFile], files: Sequence[InputFile], media: Sequence[InputFile]
    ) -> list[_Record]:
        by_name = {composed(file.name): file for file in files}
        found: list[_Record] = []
        first: dict[str, InputFile] = {}
        for table in tables:
            if (twin := first.setdefault(_parent(table.name), table)) is not table:
                raise DataError(f"{twin.name} and {table.name} describe one folder. Keep one.")
            rows, bad = metadata.read_rows(table, self.spec)
            self.bad += bad
            for place, name, columns in rows:
                if name and (file := by_name.get(composed(name))):
                    found.append(_Record(file, columns))
                else:
                    self._reject(
                        f"{place}: `path` has no file {columns[metadata.FILE_NAME]!r}. Correct "
                        "the name, with its capitals and its suffix, or remove the row."
                    )
        described = {file.name for file, _ in found}
        for file in media:
            if file.name not in described:
                self._reject(f"{file.name} has no row in a metadata file. Add one, or remove it.")
        return found

    def _reject(self, cause: str) -> None:
        if self.spec.on_bad_record != "skip":
            raise DataError(f"{cause} Or set `on_bad_record: skip`.")
        self.bad += 1


def _group(root: str, number: int, records: Sequence[_Record], bad: int) -> InputFile:
    files, columns = zip(*records, strict=True)
    sizes, name = [file.size for file in files], f"{root}/group-{number:05}"
    index = json.dumps({"records": columns, "sizes": sizes, "bad": bad})
    versions = [file.version for file in files]
    version = json_hash([index, versions]) if all(versions) else ""
    return InputFile(name, Path(name), "files", sum(sizes), version, companions=files, index=index)


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _shared(names: Iterable[str]) -> str:
    """The innermost folder that all lie in. Unlike `commonpath`, it leaves a URL whole."""
    return "/".join(os.path.commonprefix([n.split("/") for n in names]))  # noqa: RUF071 - by part


def _by_path(record: _Record) -> list[str]:
    return composed(record.columns["path"]).split("/")


def _mixed(record: _Record) -> tuple[float, list[str]]:
    """Only a few streamed groups are shuffled together, so each must draw on every class."""
    return _fraction(record, seed=1), _by_path(record)


def _fraction(record: _Record, seed: int) -> float:
    return xxhash.xxh3_64_intdigest(composed(record.columns["path"]).encode(), seed) / 2**64


def _runs(records: Sequence[_Record]) -> Iterator[Sequence[_Record]]:
    start = 0
    for stop, record in enumerate(records, 1):
        chance = max(1 / GROUP_FILES, record.file.size / GROUP_BYTES)
        if stop == len(records) or _fraction(record, seed=0) < chance:
            yield records[start:stop]
            start = stop
