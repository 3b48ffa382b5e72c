"""From the paths of a spec to the files that they name, within the folders allowed."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import DataError, Forbidden
from .readers import InputFile, format_of, saved
from .spec import SourceSpec

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = re.compile(r"\..*|_[^.]*|(readme|licen[cs]e)(\.(md|rst|txt))?", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    """Where relative paths start, and the folders that may be read (None: any)."""

    base: Path
    roots: tuple[Path, ...] | None = None
    modules: tuple[str, ...] = ()

    def check(self, spec: SourceSpec) -> None:
        """Raise unless the spec's paths are allowed and match files. Reads no data."""
        self.files(spec)

    def files(self, spec: SourceSpec) -> list[InputFile]:
        """The spec's files, each once: its paths in the order given, each sorted by name."""
        try:
            found = [path for pattern in spec.paths for path in self._expand(pattern, spec.split)]
            files = [self._input(path) for path in dict.fromkeys(found)]
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if spec.text_unit != "line" and all(file.format != "text" for file in files):
            raise DataError(f"`text_unit` is for text files, and {spec.path} has none. Remove it.")
        return files

    def tokenizer(self, name: str) -> Path | str:
        """The file or folder of a local tokenizer, or else its name on the Hub."""
        path = self._absolute(name)
        if _HUB_NAME.fullmatch(name) and not name.endswith(".json") and not path.exists():
            if Path(name).exists():  # transformers would prefer it to the Hub
                return self.tokenizer(str(Path(name).absolute()))
            return name
        self._confine(path)
        if not path.exists():
            raise DataError(f"Tokenizer {path} does not exist. Give a Hub name, folder or file.")
        if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
            path = path.parent
        for member in (path, *path.glob("*"), *path.glob("additional_chat_templates/*")):
            self._confine(member)
        return path

    def _absolute(self, name: str) -> Path:
        return self.base.absolute() / os.path.expanduser(name)  # noqa: PTH111 - never raises

    def _confine(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if self.roots is None or any(real.is_relative_to(root.resolve()) for root in self.roots):
            return real
        raise Forbidden(
            f"{path} is outside the server's data roots ({', '.join(map(str, self.roots))}). "
            "Move it under one, or start the server with another --data-root."
        )

    def _input(self, path: Path) -> InputFile:
        real = self._confine(path)
        if not real.is_file():
            raise DataError(f"{path} is not a regular file. Correct `path`.")
        return InputFile(str(path), real, format_of(path), real.stat().st_size)

    def _expand(self, pattern: str, split: str | None) -> list[Path]:
        if "://" in pattern:
            raise DataError("`path` takes local files, not URLs. Download the data first.")
        path = self._absolute(pattern)
        self._confine(path)
        if path.exists():
            matches = [path]
        else:
            names = glob.glob(  # noqa: PTH207 - Path.glob refuses absolute patterns
                os.path.expanduser(pattern),  # noqa: PTH111
                root_dir=self.base,
                recursive=True,
            )
            matches = _data_among([self.base.absolute() / name for name in names])
        if found := [file for match in matches for file in self._walk(match, split, frozenset())]:
            return found
        raise DataError(f"{path} matches no data file. Correct `path`.")

    def _walk(self, path: Path, split: str | None, above: frozenset[Path]) -> Iterator[Path]:
        real = self._confine(path)
        if saved.is_saved(path):
            yield from saved.data_files(path, split, self._confine)
        elif split is not None:
            raise DataError(
                f"`split` picks from a saved DatasetDict, and {path} is not one. Remove `split`."
            )
        elif not path.is_dir():
            yield path
        elif real not in above:
            for member in _data_among(list(path.iterdir())):
                yield from self._walk(member, split, above | {real})


def _data_among(paths: list[Path]) -> list[Path]:
    """Leave out hidden files, markers such as _SUCCESS, and a dataset's read-me and licence."""
    return sorted(
        path
        for path in paths
        if not _NOT_DATA.fullmatch(path.name) or (path.is_dir() and path.name[0] != ".")
    )
