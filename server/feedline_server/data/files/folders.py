"""From a local path in `path` to the files that it names, and which names stand for data."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from pathlib import Path

from feedline_server.data.formats import InputFile, format_of, hf_disk, is_media, refuse_pointer
from feedline_server.errors import DataError, Forbidden

MAX_RANGE = 100_000
_RANGE = re.compile(r"\{(\d{1,12})\.\.(\d{1,12})\}")
_CLIMBING = re.compile(r"^[^*?[]*[*?[].*/\.\.(/|$)", re.DOTALL)
_SUM = r"(md5|sha\d*|b2|check)[-_]?sums?"
_NOT_DATA = re.compile(
    r"\..*|_[^.]*|(readme|licen[cs]e)(\.(md|rst|txt))?|thumbs\.db|desktop\.ini|citation\.(cff|bib)"
    rf"|(.*[-_.])?{_SUM}(\.(txt|asc|sig|gpg))?|.*\.(md5|sha\d+|crc|sfv)"
    r"|ehthumbs\.db|icon\r|.*:zone\.identifier"
    r"|((tag)?manifest-)?(md5|sha\d+)\.txt"
    r"|(dataset[-_](infos?|dict|metadata)|datapackage|croissant)\.json",
    re.IGNORECASE,
)
_MAYBE_NOT_DATA = re.compile(
    r"(_?metadata|manifest|state|stats|checksums)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",
    re.IGNORECASE,
)


def is_data(name: str, *, folder: bool = False) -> bool:
    """Hidden names are not, nor markers, checksum lists and what a dataset says about itself."""
    if folder:
        return not name.startswith(".") and name not in ("lost+found", "@eaDir")
    return not _NOT_DATA.fullmatch(name)


def without_leftovers(files: list[InputFile]) -> list[InputFile]:
    """Names such as metadata.json may be data, so they are kept alone or among other JSON."""
    sure = [file for file in files if not _MAYBE_NOT_DATA.fullmatch(Path(file.name).name)]
    among_json = any(file.name.lower().endswith(".json") for file in sure)
    return sure if sure and not among_json else files


def spelled_out(pattern: str, subject: str) -> list[str]:
    """The names for which ranges stand. Numbers are as wide as the first is written."""
    segments = _RANGE.split(pattern)
    ends = list(zip(segments[1::3], segments[2::3], strict=True))
    spans = [range(int(first), int(last) + 1) for first, last in ends]
    if not 0 < prod(map(len, spans)) <= MAX_RANGE:
        raise DataError(f"The ranges of {subject} must rise, and name at most {MAX_RANGE:,} files.")
    numbers = [[str(n).zfill(len(e[0])) for n in span] for e, span in zip(ends, spans, strict=True)]
    return [
        "".join(text + number for text, number in zip(segments[::3], (*chosen, ""), strict=True))
        for chosen in product(*numbers)
    ]


@contextmanager
def explaining_access() -> Iterator[None]:
    """Turn what the file system refuses into an error that says to whom."""
    try:
        yield
    except PermissionError as error:
        path = Path(error.filename)
        closed = (p for p in reversed(path.parents) if not os.access(p, os.X_OK))
        raise DataError(
            f"Cannot read {next(closed, path)}: permission is denied to user id {os.geteuid()} "
            f"(group {os.getegid()}), as which Feedline runs. Give that user or its group leave "
            "to read it, or name only the other data."
        ) from error
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error


def refuse_dangling(path: Path) -> None:
    """Raise if a link leads nowhere, as one does whose volume is not mounted."""
    if path.is_symlink() and not path.exists():
        raise DataError(
            f"{path} is a link to {path.readlink()}, which does not exist. Restore or mount "
            "that, or remove the link."
        )


@dataclass(frozen=True)
class LocalListing:
    """Relative paths start at `base`. With `roots`, nothing outside them is read or even named."""

    base: Path
    roots: tuple[Path | str, ...] | None

    def absolute(self, name: str) -> Path:
        return self.base.absolute() / os.path.expanduser(name)  # noqa: PTH111 - never raises

    def confine(self, path: Path, subject: str | None = None) -> Path:
        """A `subject` is named in place of a path whose name the sender is not to learn."""
        real = Path(os.path.realpath(path))
        allowed = (root for root in self.roots or () if isinstance(root, Path))
        if self.roots is None or any(real.is_relative_to(root.resolve()) for root in allowed):
            return real
        raise Forbidden(
            f"{subject or path} is outside the server's data roots "
            f"({', '.join(map(str, self.roots))}). "
            "Move it under one, or start the server with another --data-root "
            "(in Python, `data_roots`)."
        )

    def file(self, path: Path, given_format: str | None) -> InputFile:
        return self._described(path, self.confine(path), given_format)

    def _described(self, path: Path, real: Path, given_format: str | None) -> InputFile:
        if not real.is_file():
            refuse_dangling(path)
            raise DataError(f"{path} is not a regular file. Correct `path`.")
        if not os.access(real, os.R_OK):
            path.open("rb").close()  # raises with the cause
        status = real.stat()
        file = InputFile(str(path), real, "files", status.st_size, str(status.st_mtime_ns))
        if is_media(path.name) and not given_format:  # They are many, and their reader looks.
            return file
        refuse_pointer(file)
        return replace(file, format=given_format or format_of(path))

    def matches(self, pattern: str) -> list[Path]:
        path = self.absolute(pattern)
        self.confine(path)
        if os.path.exists(path):  # noqa: PTH110 - never raises
            return [path]
        if self.roots is not None and _CLIMBING.search(pattern):
            raise Forbidden(
                f"{pattern} has '..' after a wildcard, so it could leave every --data-root. "
                "Write it without '..'."
            )
        confine = partial(self.confine, subject=f"A link's target among the matches of {path}")
        pattern = os.path.expanduser(pattern)  # noqa: PTH111
        _check_searched(pattern, self.base.absolute(), confine)
        names = glob.glob(pattern, root_dir=self.base, recursive=True)  # noqa: PTH207
        matches = sorted(self.base.absolute() / name for name in names)
        if glob.has_magic(path.name):
            matches = _data_among(matches)
        for match in matches:
            confine(match)
        return matches

    @explaining_access()
    def files(self, pattern: str, split: str | None, given_format: str | None) -> list[InputFile]:
        matches = self.matches(pattern)
        if found := [file for match in matches for file in self._walk(match, split, frozenset())]:
            return [self._described(path, real, given_format) for path, real in found]
        if _RANGE.search(pattern):
            patterns = spelled_out(pattern, pattern)
            return [file for each in patterns for file in self.files(each, split, given_format)]
        raise DataError(f"{self.absolute(pattern)} matches no data file. Correct `path`.")

    def _walk(
        self, path: Path, split: str | None, above: frozenset[Path]
    ) -> Iterator[tuple[Path, Path]]:
        """Yield each file's path, and the same with its links resolved."""
        real = self.confine(path)
        if hf_disk.is_saved(path):
            yield from ((f, self.confine(f)) for f in hf_disk.data_files(path, split, self.confine))
        elif split is not None:
            raise DataError(
                f"`split` picks from a saved DatasetDict, and {path} is not one. Remove `split`."
            )
        elif not path.is_dir():
            yield path, real
        elif real not in above:
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if entry.is_file(follow_symlinks=False):
                    if is_data(entry.name):
                        yield path / entry.name, real / entry.name
                elif is_data(entry.name, folder=(member := path / entry.name).is_dir()):
                    yield from self._walk(member, split, above | {real})


def _data_among(paths: list[Path]) -> list[Path]:
    return sorted(path for path in paths if is_data(path.name, folder=path.is_dir()))


def _check_searched(pattern: str, base: Path, confine: Callable[[Path], object]) -> None:
    """Raise for a folder that a glob must search and cannot: `glob` takes it for an empty one.

    `confine` is asked before any name that a wildcard has matched is told.
    """
    parts = Path(pattern).parts
    for depth, following in enumerate(parts):
        prefix = str(Path(*parts[:depth]))
        for name in glob.iglob(prefix, root_dir=base, recursive=True):  # noqa: PTH207
            try:
                if is_data((path := base / name).name, folder=True) or name == prefix:
                    _check_folder(path, listed=glob.has_magic(following))
            except (OSError, DataError):
                if name != prefix:
                    confine(path)
                raise


def _check_folder(path: Path, *, listed: bool) -> None:
    refuse_dangling(path)
    if path.is_dir():
        os.stat(f"{path}/.")  # noqa: PTH116 - a Path drops the dot, which needs leave to enter
        if listed:
            os.scandir(path).close()
