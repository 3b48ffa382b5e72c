"""Preparing a streamed source, a few files at a time.

Each file goes through the same steps as a whole source, into a small cache of its own. That is one
entry of the server's cache, and so is made, held and evicted as one.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

from feedline_server.data.cache.entries import Cache, Meta, cache_key, size_of
from feedline_server.data.cache.manifest import (
    RULES,
    BatchSchema,
    FileStats,
    SourceManifest,
    StreamedFile,
    StreamManifest,
    decode_schema,
    encode_schema,
)
from feedline_server.data.executors.runner import Task, about
from feedline_server.data.files.download import local_copy
from feedline_server.data.files.media.groups import folder_of
from feedline_server.data.files.resolve import PathResolver
from feedline_server.data.formats import InputFile
from feedline_server.data.packing.build_samples import LayoutConfig, build_layout
from feedline_server.data.packing.segments import PackingConfig
from feedline_server.data.packing.subsets import Subset
from feedline_server.data.prepare.batch_schema import unify_named
from feedline_server.data.prepare.expand import PendingSource, manifest_of, packing_config
from feedline_server.data.prepare.source_files import EVALUATE_ELSEWHERE, same_content
from feedline_server.data.prepare.stream_cache import HeldShard, StreamCache
from feedline_server.data.preprocess.build_shard import (
    check_absent,
    hash_file,
    manifest_file,
    write_shard,
)
from feedline_server.data.preprocess.columns import FOLDER_IS_COLUMN
from feedline_server.data.preprocess.config import ShardConfig, shard_config
from feedline_server.data.progress import OnBytes
from feedline_server.errors import DataError, file_changed_error
from feedline_server.spec.source import SourceSpec

_HELD_WINDOWS = 3
"""A step may lie in two windows, and a third is fetched ahead."""


class Streamer:
    """Lists a streamed source, and prepares some of its files at a time.

    One is made for each call of the `Preparer`, on that call's thread. `build` runs tasks in the
    executor.
    """

    def __init__(
        self,
        cache: Cache,
        stream_cache: StreamCache,
        batch_schema: BatchSchema,
        resolver: PathResolver,
        build: Callable[[Iterable[Task[None]]], None],
        fast_tokenizer: bool,
    ) -> None:
        self._fast_tokenizer = fast_tokenizer
        self._cache, self._stream_cache, self._build = cache, stream_cache, build
        self._batch_schema, self._resolver = batch_schema, resolver

    def manifest(
        self,
        name: str,
        spec: SourceSpec,
        files: list[InputFile],
        windows: Iterable[Sequence[int]],
        evaluation: SourceManifest | None,
    ) -> SourceManifest:
        """Return a manifest of the files as listed, with the columns of the first window."""
        listed = tuple(map(_listed, files))
        stream = StreamManifest(
            spec=spec.model_dump(mode="json", exclude_defaults=True), files=listed, rules=RULES
        )
        manifests: list[SourceManifest] = []
        for numbers in windows:
            shards = self.fetch(name, stream, numbers)
            if manifests := [shard.manifest for shard in shards if shard.manifest]:
                break
        with about(name):
            if not manifests:
                raise DataError(f"it is empty: {files[0].name} and the rest have no usable record.")
            self._check_first(shards, min(len(files), _HELD_WINDOWS * spec.window))
            _refuse_copies(shards, evaluation)
            schema = unify_named((p.files[0].path, decode_schema(p.row_schema)) for p in manifests)
        configure = partial(shard_config, self._batch_schema, spec)
        configs = map(configure, {f.format: f for f in files}.values())
        corrections = sorted({name for shard in shards for name in shard.stats.corrections})
        folders = [configure(f).folders for f in files] if FOLDER_IS_COLUMN in corrections else []
        fingerprint = cache_key(
            [(PurePosixPath(file.name).name, file.size, file.version) for file in files],
            # Two corpora can be listed alike: numbered files of one size, unpacked at one time.
            [shard.stats.hash for shard in shards],
            [config.without_folders.describe() for config in configs],
            LayoutConfig((), Subset(), packing_config(self._batch_schema.shaping, spec)).key,
            *corrections,
            *folders,
        )
        row_schema = encode_schema(schema) if schema.names else None
        return SourceManifest(
            fingerprint=fingerprint,
            samples=0,
            max_id=max(filter(None, (each.max_id for each in manifests)), default=None),
            warnings=tuple(sorted({line for shard in shards for line in shard.stats.warnings})),
            files=(),
            row_schema=row_schema,
            eval=evaluation,
            stream=stream,
        )

    def fetch(self, name: str, stream: StreamManifest, numbers: Sequence[int]) -> list[HeldShard]:
        """Return some of the files' entries, and make those that the cache lacks."""
        with about(name):
            spec = self._resolver.pin_lists(SourceSpec.model_validate(stream.spec))
            self._resolver.check_transform(spec.transform)
            tasks = [self._task(name, spec, self._revisit(spec, stream, n)) for n in numbers]
        found = {key: self._stream_cache.find(key) for key, _ in tasks}
        # More than once only if another replica evicts an entry before it is held.
        while missing := {key: task for key, task in tasks if found[key] is None}:
            with self._stream_cache.room_for({key: task.size for key, task in missing.items()}):
                self._build(missing.values())
                found |= {key: self._stream_cache.find(key) for key in missing}
        return [shard for key, _ in tasks if (shard := found[key])]

    def _revisit(self, spec: SourceSpec, stream: StreamManifest, number: int) -> InputFile:
        if (listed := stream.files[number]).format != "files":
            return self._resolver.revisit(listed)
        group = _groups(self._resolver, spec.model_dump_json(), stream.files)[listed.name]
        files = (self._resolver.revisit(_listed(file)) for file in group.members)
        return replace(group, companions=tuple(files))

    def _task(self, name: str, spec: SourceSpec, file: InputFile) -> tuple[str, Task[None]]:
        config = shard_config(self._batch_schema, spec, file, self._fast_tokenizer)
        packing = packing_config(self._batch_schema.shaping, spec)
        # A file can be rewritten with its size and time kept, but not with this one.
        touched = None if file.is_remote else [f.path.stat().st_ctime_ns for f in file.members]
        key = cache_key(
            _listed(file).model_dump(),
            touched,
            config.describe(),
            LayoutConfig((), Subset(), packing).key,
            RULES,
            *(packing.limits if packing.max_piece else ()),  # It counts samples of this length.
        )
        work = partial(_build, self._cache, key, file, config, packing)
        return key, Task(name, file.name, file.size, work)

    def _check_first(self, shards: Sequence[HeldShard], held: int) -> None:
        pinned = [
            (shard.cache, shard.manifest.files[0].shard) for shard in shards if shard.manifest
        ]
        check_absent([cache.meta("shards", key) for cache, key in pinned])
        needed = sum(shard.size for shard in shards) * held // len(shards)
        if needed > self._stream_cache.limit:
            raise DataError(
                f"streaming it keeps {held} prepared files at hand, about {needed:,} bytes, and "
                f"--cache-size is {self._stream_cache.limit:,}. Raise it, lower `window`, or use "
                "smaller files."
            )


def _listed(file: InputFile) -> StreamedFile:
    facts = {name: getattr(file, name) for name in ("name", "format", "size", "version")}
    companions = () if file.index else file.companions
    return StreamedFile(**facts, companions=tuple(map(_listed, companions)))


@lru_cache(maxsize=64)
def _groups(
    resolver: PathResolver, spec: str, listed: tuple[StreamedFile, ...]
) -> dict[str, InputFile]:
    """A job stores a group without its many files, so each replica lists those again, once."""
    training = SourceSpec.model_validate_json(spec).model_copy(
        update={"eval_path": None, "eval_split": None}
    )
    found = resolver.relist(training, listed[0].name)
    for group in listed:
        if group.name not in found or _listed(found[group.name]) != group:
            raise file_changed_error(f"The folder {folder_of(group.name)}")
    return found


def _refuse_copies(shards: Sequence[HeldShard], evaluation: SourceManifest | None) -> None:
    trained = {shard.stats.hash: shard.manifest.files[0].path for shard in shards if shard.manifest}
    for file in evaluation.files if evaluation else ():
        if file.hash in trained:
            raise DataError(f"{same_content(file.path, trained[file.hash])}. {EVALUATE_ELSEWHERE}")


def _build(
    cache: Cache,
    key: str,
    file: InputFile,
    config: ShardConfig,
    packing: PackingConfig,
    on_bytes: OnBytes,
) -> None:
    """Progress is noted in the draft, so that another replica that waits for it can pass it on."""
    awaited = cache.folder("streams", key).with_suffix(".tmp") / "progress"

    def pass_on_progress() -> None:
        done = 0
        with suppress(FileNotFoundError, ValueError):
            done = int(awaited.read_text())
        on_bytes(done)

    def write(folder: Path) -> Meta:
        def note_progress(done: int) -> None:
            note.write_text(str(done))
            on_bytes(done)

        own, note = Cache(folder), folder / awaited.name
        with local_copy(file, folder, lambda done: note_progress(done // 2)) as local:
            content = hash_file(local, lambda _: None)
            shard = content.key(config)

            def reading(done: int) -> None:
                note_progress((file.size + done) // 2)

            own.build("shards", shard, partial(write_shard, cache, local, content, config, reading))
        files = (manifest_file(file, content, config, shard),)
        meta, layout = own.meta("shards", shard), LayoutConfig((shard,), Subset(), packing, files)
        findings = {name: meta[name] for name in ("skipped", "warnings", "corrections")}
        manifest, stats = None, FileStats(hash=content.hash, samples=0, **findings)
        if meta["parts"]:
            if layout.needs_layout:
                build_layout(own, layout, lambda _: None)
            manifest = manifest_of(own, PendingSource(files, layout, Counter(meta["skipped"])))
            stats = stats.model_copy(
                update=manifest.model_dump(include=set(FileStats.model_fields))
            )
        note.unlink(missing_ok=True)
        return {
            "count": stats.model_dump(),
            "pin": manifest and manifest.model_dump(),
            "size": size_of(folder),
        }

    cache.build("streams", key, write, waiting=pass_on_progress)
