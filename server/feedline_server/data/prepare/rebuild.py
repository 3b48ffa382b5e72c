"""Making again what a stored job's manifests name, under the keys that they give it.

A key covers the input and the settings, so the same key is proof of the same file. Only a
correction can make other samples of it than the job was given, and so those are counted first.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from feedline_server.data.cache.entries import Cache, Entry, Kind, Meta, size_of
from feedline_server.data.cache.in_place import confirm
from feedline_server.data.cache.manifest import BatchSchema, ManifestFile, SourceManifest
from feedline_server.data.cache.token_files import touch_layout
from feedline_server.data.executors.runner import Task, TaskRunner
from feedline_server.data.files.media.groups import folder_of
from feedline_server.data.files.resolve import PathResolver
from feedline_server.data.files.urls import is_url
from feedline_server.data.formats import InputFile
from feedline_server.data.packing.build_samples import (
    LayoutConfig,
    build_layout,
    has_layout,
    layout_counts,
)
from feedline_server.data.packing.subsets import Subset
from feedline_server.data.prepare.batch_schema import in_buckets
from feedline_server.data.prepare.expand import packing_config
from feedline_server.data.preprocess.build_shard import FileHash
from feedline_server.data.preprocess.config import shard_config
from feedline_server.data.progress import OnBytes
from feedline_server.errors import DataError, file_changed_error
from feedline_server.spec.source import SourceSpec

_AFRESH = "Swap the source for the same files, or make a new job."


@dataclass(frozen=True)
class PinnedSource:
    """A spec that a job has or once had, and the sources that were made of it, by name."""

    name: str
    spec: SourceSpec
    manifests: Mapping[str, SourceManifest]

    @property
    def sets(self) -> Iterator[tuple[str, SourceManifest]]:
        """The training and evaluation sets that are prepared whole."""
        for name, manifest in self.manifests.items():
            yield from ((name, each) for each in (manifest, manifest.eval) if each and each.files)

    @property
    def in_place(self) -> list[ManifestFile]:
        """The files that are read where they are."""
        return list(dict.fromkeys(f for _, each in self.sets for f in each.files if f.in_place))

    @property
    def entries(self) -> list[Entry]:
        found: list[Entry] = [("shards", f.shard) for _, each in self.sets for f in each.files]
        found += [("layouts", each.layout) for _, each in self.sets if each.layout]
        return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Rebuilder:
    """Builds the entries that one pinned source lacks. It serves one call of the `Preparer`."""

    cache: Cache
    batch_schema: BatchSchema
    source: PinnedSource
    resolver: PathResolver
    build_shards: Callable[[SourceSpec, list[InputFile]], Sequence[ManifestFile]]
    build: Callable[[Iterable[Task[None]]], None]

    def run(self) -> None:
        """Raises DataError, naming the file, if the data is gone or differs."""
        for file in self.source.in_place:
            confirm(self.cache, file)
        files = {file.shard: file for _, each in self.source.sets for file in each.files}
        lost = [file for key, file in files.items() if not self.cache.touch("shards", key)]
        shards = {key: key for key in files} | (self._shards(lost) if lost else {})
        sets = [
            (each, self._layout(name, each, shards))
            for name, each in self.source.sets
            if any(file in lost for file in each.files) or not self._has_layout(each)
        ]
        self._build_layouts([layout for _, layout in sets])
        for manifest, layout in sets:
            self._check_counts(manifest, layout)
        for pinned, made in shards.items():
            self._adopt("shards", made, pinned)
        for manifest, layout in sets:
            if manifest.layout and not self._has_layout(manifest):
                self.cache.discard("layouts", manifest.layout)
                self._adopt("layouts", layout.key, manifest.layout)

    def _has_layout(self, manifest: SourceManifest) -> bool:
        shards = [file.shard for file in manifest.files]
        return not manifest.layout or touch_layout(self.cache, manifest.layout, shards)

    def _shards(self, lost: Sequence[ManifestFile]) -> dict[str, str]:
        """Return the key under which each shard is made today, by the key that the job has."""
        spec, inputs = self.resolver.pin_lists(self.source.spec), self._find(lost)
        self.resolver.check_transform(spec.transform)
        keys = {}
        for pinned, file, made in zip(lost, inputs, self.build_shards(spec, inputs), strict=True):
            content, config = (
                FileHash(made.hash or "", ()),
                shard_config(self.batch_schema, spec, file),
            )
            if pinned.shard not in (
                made.shard,
                *map(content.key, (config, config.without_folders)),
            ):
                has_code = spec.transform or spec.value_lists
                how = ", or its `transform` or `not_in_file`," if has_code else ""
                raise file_changed_error(pinned.path + how)
            keys[pinned.shard] = made.shard
        return keys

    def _find(self, lost: Sequence[ManifestFile]) -> list[InputFile]:
        spec, listed = self.source.spec, {}
        if unlisted := [file for file in lost if "://" in file.path or _is_group(file)]:
            listed = self.resolver.relist(spec, max((f.path for f in unlisted), key=is_url))
        for file in lost:
            if file not in unlisted and (
                found := self.resolver.local_file(Path(file.path), spec.format)
            ):
                listed[file.path] = found
            if file.path not in listed:
                raise file_changed_error(file.path, "has vanished")
        return [listed[file.path] for file in lost]

    def _layout(
        self, name: str, manifest: SourceManifest, shards: Mapping[str, str]
    ) -> LayoutConfig:
        """A manifest does not say how its samples were chosen and cut, but its key does."""
        shaping, pinned = self.batch_schema.shaping, tuple(file.shard for file in manifest.files)
        groups = None, name.removeprefix(f"{self.source.name}/")
        fractions, either = (None, shaping.eval_fraction), (False, True)
        packings = [packing_config(shaping, self.source.spec, is_masked=each) for each in either]
        packings += [packing.without_repack for packing in packings]
        for group, fraction, held_out, packing in product(groups, fractions, either, packings):
            layout = LayoutConfig(
                pinned, Subset(group, fraction, held_out), packing, manifest.files
            )
            if layout.key == manifest.fingerprint:
                return replace(layout, shards=tuple(shards[key] for key in pinned))
        raise DataError(f"its record fits no way to lay out {manifest.files[0].path}. {_AFRESH}")

    def _build_layouts(self, layouts: Iterable[LayoutConfig]) -> None:
        self.build(
            Task(
                self.source.name,
                "its samples",
                sum(size_of(self.cache.folder("shards", shard)) for shard in layout.shards),
                partial(build_layout, self.cache, layout),
            )
            for layout in layouts
            if layout.needs_layout and not has_layout(self.cache, layout)
        )

    def _check_counts(self, manifest: SourceManifest, layout: LayoutConfig) -> None:
        metas = [self.cache.meta("shards", shard) for shard in layout.shards]
        counts = layout_counts(self.cache, layout)
        samples = counts.get("samples", sum(sum(meta["parts"]) for meta in metas))
        made = {"sizes": counts.get("buckets", (samples,)), "eval": None}
        sizes = in_buckets(self.batch_schema, manifest.model_copy(update=made)).sizes
        if tuple(sizes) == manifest.sizes and counts.get("tokens", 0) in (0, manifest.tokens):
            return
        if layout.key == manifest.fingerprint:  # Or it would be served as the job's own.
            kind: Kind = "layouts" if manifest.layout else "shards"
            for key in [layout.key] if manifest.layout else layout.shards:
                self.cache.discard(kind, key)
        for file, meta in zip(manifest.files, metas, strict=True):
            if corrections := meta.get("corrections"):
                raise DataError(
                    f"an earlier release counted other samples in {file.path} than it has after a "
                    f"correction ({'; '.join(corrections)}), so training cannot go on without "
                    f"repeating or losing some. {_AFRESH}"
                )
        raise DataError(
            f"{manifest.files[0].path} and the files with it now give other samples than the job "
            f"has counted, as a `transform` may that is not deterministic. {_AFRESH}"
        )

    def _adopt(self, kind: Kind, made: str, pinned: str) -> None:
        """Put a corrected entry where an old job looks for it.

        It states no `rules`, so no new job takes that key, and with it the old checkpoints.
        """

        def write(folder: Path) -> Meta:
            contents = self.cache.contents(kind, made)
            for name in contents.files:
                self.cache.check_file(kind, made, name, whole=True)
                shutil.copyfile(self.cache.folder(kind, made) / name, folder / name)
            return {key: value for key, value in contents.meta.items() if key != "rules"}

        if made != pinned:
            self.cache.build(kind, pinned, write)


def _is_group(file: ManifestFile) -> bool:
    return bool(folder_of(file.path)) and not Path(file.path).is_file()


def correction_warnings(cache: Cache, source: PinnedSource) -> list[str]:
    """Tell of the files that were built again with other text or labels than a job first had."""
    files = {file.shard: file.path for _, each in source.sets for file in each.files}
    metas = {path: cache.meta("shards", shard) for shard, path in files.items()}
    touched = {
        p: m["corrections"] for p, m in metas.items() if m.get("corrections") and "rules" not in m
    }
    if not touched:
        return []
    corrections = sorted({correction for each in touched.values() for correction in each})
    warning = (
        f"{len(touched):,} file(s), such as {min(touched)}, were prepared again with a correction "
        f"({'; '.join(corrections)}), so a replay differs from what an earlier release served. "
        "To go on as before, put back a copy of the old cache."
    )
    return [warning]


def find_damage(runner: TaskRunner, kind: Kind, sources: Mapping[Any, str]) -> bool:
    """Verify the entries that are about to be reused, given by key. Damaged ones count as gone."""
    cache = runner.cache
    sizes = {key: size_of(cache.folder(kind, key)) for key in sources if key}
    tasks = [
        Task(sources[key], "its cache entry", size, partial(_verify, cache, kind, key))
        for key, size in sizes.items()
        if size
    ]
    return any(runner.hash(tasks))


def _verify(cache: Cache, kind: Kind, key: str, on_bytes: OnBytes) -> str | None:
    done = 0

    def on_read(size: int) -> None:
        nonlocal done
        on_bytes(done := done + size)

    return cache.verify(kind, key, on_read)
