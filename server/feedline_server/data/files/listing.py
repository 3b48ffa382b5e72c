"""From a URL in `path` to the files that it names."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fsspec.utils import glob_translate

from feedline_server.data.files.backend import Missing, ObjectInfo
from feedline_server.data.files.backends import backend_for, lister_for
from feedline_server.data.files.folders import is_data, spelled_out
from feedline_server.data.files.retry import PATIENCE, retrying
from feedline_server.data.files.urls import Roots, Url, confine
from feedline_server.data.formats import InputFile, format_of
from feedline_server.errors import DataError

_WILDCARD = re.compile(r"[*?[]")
_RANGE_IN_NAME = re.compile(r"\{\d+\.\.\d+\}.*\.\w+$")
_AT_ONCE = 16
_GLANCE_SECONDS = 5.0


@dataclass(frozen=True)
class Listing:
    """A `glance` is for a caller that waits: it takes a few requests, and may find only some."""

    roots: Roots
    format: str | None
    partial_listing: bool = False

    def files(self, pattern: str) -> list[InputFile]:
        url = confine(pattern, self.roots)
        entries = self._on_the_web(url) if url.is_web else self._in_a_bucket(url)
        return [self._input(replace(url, key=entry.key), entry) for entry in entries]

    def find(self, name: str) -> InputFile | None:
        """Return the file of exactly this name, if there is one."""
        with suppress(Missing):
            return self._input(url := confine(name, self.roots), self._stat(url))
        return None

    @property
    def _patience(self) -> float:
        return _GLANCE_SECONDS if self.partial_listing else PATIENCE

    def _stat(self, url: Url) -> ObjectInfo:
        return retrying(partial(backend_for(url).stat, url, self.roots), str(url), self._patience)

    def _on_the_web(self, url: Url) -> list[ObjectInfo]:
        if "*" in url.key or "[" in url.key or not url.key.rpartition("/")[2]:
            raise DataError(
                f"{url} names no single file, and a web server cannot be listed. Give a list of "
                "files, or a range such as shard-{000..127}.jsonl."
            )
        return self._each(url)

    def _each(self, url: Url) -> list[ObjectInfo]:
        """The files that a URL's ranges stand for. Every one must exist."""
        keys = spelled_out(url.key, str(url))
        keys = list(dict.fromkeys([keys[0], keys[-1]])) if self.partial_listing else keys
        urls = [confine(str(replace(url, key=key)), self.roots) for key in keys]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(self._stat, urls))

    def _in_a_bucket(self, url: Url) -> list[ObjectInfo]:
        """As in a folder: what matches is taken with all below it, in the order of its path."""
        if wildcard := _WILDCARD.search(url.key):
            start = url.key[: wildcard.start()]
            glob = re.compile(glob_translate(url.key.rstrip("/")))
        else:
            if url.key.rpartition("/")[2]:
                with suppress(Missing):
                    return [self._stat(url)]
                if _RANGE_IN_NAME.search(url.key):
                    return self._each(url)
            start, glob = url.key and url.key.removesuffix("/") + "/", None
        listed, is_whole = self._list(replace(url, key=start))
        found = [e for e in listed if _is_wanted(e.key, start.count("/"), glob, url.key)]
        if is_whole and not found:
            raise DataError(f"{url} matches no data file. Correct `path`.")
        _refuse_saved(url, found, listed)
        return sorted(found, key=lambda entry: entry.key.split("/"))

    def _list(self, prefix: Url) -> tuple[list[ObjectInfo], bool]:
        """The objects under a prefix, and whether those are all. Each page is retried alone."""
        listed: list[ObjectInfo] = []
        token = None
        while True:
            ask = partial(lister_for(prefix).page, prefix, token)
            page, token = retrying(ask, str(prefix), self._patience)
            listed += page
            if token is None or self.partial_listing:
                return listed, token is None

    def _input(self, url: Url, entry: ObjectInfo) -> InputFile:
        name, path = str(url), Path(url.key)
        try:
            confine(name, self.roots)
            found = self.format or format_of(path)
        except DataError as error:
            raise DataError(f"{name} cannot be used: {error}") from None
        return InputFile(name, path, found, entry.size, entry.version, roots=self.roots)


def _is_wanted(key: str, depth: int, glob: re.Pattern[str] | None, pattern: str) -> bool:
    """`depth` is the number of folders that the pattern spells out."""
    *folders, name = parts = key.split("/")
    if not (name and is_data(name) and all(is_data(f, folder=True) for f in folders[depth:])):
        return False
    paths = ("/".join(parts[: end + 1]) for end in range(depth, len(parts)))
    return glob is None or any(glob.match(path) or path == pattern.rstrip("/") for path in paths)


def _refuse_saved(url: Url, found: list[ObjectInfo], listed: list[ObjectInfo]) -> None:
    """All its splits would be taken for one."""
    names, beside = ({e.key.rpartition("/")[2] for e in each} for each in (found, listed))
    if "state.json" in names and "dataset_info.json" in beside:
        raise DataError(
            f"{url} holds a folder written by `save_to_disk`. Name its data with a glob, such "
            "as train/data-*.arrow."
        )
