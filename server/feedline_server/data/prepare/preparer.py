"""From source specs to manifests: hash the files, build the missing shards, form samples."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from feedline_server.data.cache.entries import Cache, size_of
from feedline_server.data.cache.manifest import (
    BatchSchema,
    ManifestFile,
    SourceManifest,
    StreamManifest,
    decode_schema,
)
from feedline_server.data.executors.dask import DaskExecutor
from feedline_server.data.executors.local import LocalExecutor
from feedline_server.data.executors.runner import Task, TaskRunner, about, explained
from feedline_server.data.files.resolve import PathResolver
from feedline_server.data.formats import InputFile
from feedline_server.data.packing.build_samples import build_layout, has_layout
from feedline_server.data.prepare import remote
from feedline_server.data.prepare.batch_schema import (
    check_columns,
    check_values,
    draft_schema,
    in_buckets,
    served_schema,
    with_buckets,
    with_columns,
)
from feedline_server.data.prepare.expand import PendingSource, finish, pending_parts
from feedline_server.data.prepare.rebuild import PinnedSource, Rebuilder, find_damage
from feedline_server.data.prepare.source_files import SourceFiles, reviewed
from feedline_server.data.prepare.stream_cache import DEFAULT_LIMIT, HeldShard, StreamCache
from feedline_server.data.prepare.streaming import Streamer
from feedline_server.data.preprocess.build_shard import (
    FileHash,
    build_shard,
    find_shard,
    hash_file,
    manifest_file,
)
from feedline_server.data.preprocess.config import ShardConfig, shard_config
from feedline_server.data.progress import Progress
from feedline_server.data.tokenization.tokenizer import (
    BYTES,
    PINNED_BYTES,
    PinnedTokenizer,
    pin_tokenizer,
)
from feedline_server.errors import DataError
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec

ShardOrder = Callable[[str, int], Iterable[Sequence[int]]]
"""Given a streamed source's name and number of files, the windows in which they are first read."""
_NOT_REBUILT = (
    "this server does not prepare data. Run `feedline prepare --job NAME` with the same --store "
    "and --cache."
)


def _one_by_one(_: str, files: int) -> Iterable[Sequence[int]]:
    return ([number] for number in range(files))


class Preparer:
    """Turns source specs into manifests, building in worker processes what the cache lacks.

    Every step is keyed by its inputs, so work is done once for all jobs and replicas, and a
    preparation that is cut short goes on where it was. Its methods block, and threads may share it.

    The workers are its own or, given the address of a scheduler as `dask`, that cluster's. With
    `cached_only` it still hashes the files, but refuses to build what the cache lacks.
    FEEDLINE_NO_FAST_TOKENIZER is read here and travels with each task, so workers need not have it.
    """

    def __init__(
        self,
        cache: Cache,
        workers: int | None = None,
        *,
        cached_only: bool = False,
        cache_size: int = DEFAULT_LIMIT,
        dask: str | None = None,
        in_process_below: int = 0,
    ) -> None:
        self._cache, self._cached_only = cache, cached_only
        self._fast_tokenizer = os.environ.get("FEEDLINE_NO_FAST_TOKENIZER", "0") in ("", "0")
        self._stream_cache = StreamCache(cache, cache_size)
        self._workers = DaskExecutor(dask, cache) if dask else LocalExecutor(workers)
        self._workers.least_bytes = in_process_below

    def prepare_job(
        self,
        sample_spec: SampleSpec,
        sources: Mapping[str, SourceSpec],
        resolver: PathResolver,
        progress: Callable[[Progress], None],
        shard_order: ShardOrder = _one_by_one,
    ) -> tuple[BatchSchema, dict[str, SourceManifest]]:
        """Prepare a new job's sources, and settle what its batches look like."""
        runner = TaskRunner(self._cache, self._workers, progress)
        with explained("the job's data"):
            found = _find(sources, resolver)
            files = sum(len(source.files) for source in found.values())
            tokenizer = _pin_tokenizer(runner, sample_spec, resolver, next(iter(sources)), files)
            batch_schema = draft_schema(self._cache, sample_spec, tokenizer)
            manifests = self._prepare(runner, batch_schema, found, resolver, shard_order)
            if sample_spec.eval_fraction and not any(
                manifest.eval for manifest in manifests.values()
            ):
                raise DataError(
                    f"the eval split is empty: `eval_fraction` {sample_spec.eval_fraction} holds "
                    "out no usable record. Raise it, or give a source an `eval_path`."
                )
            batch_schema = with_buckets(with_columns(batch_schema, manifests), manifests)
            return batch_schema, _fit(runner, batch_schema, manifests)

    def prepare_more(
        self,
        batch_schema: BatchSchema,
        sources: Mapping[str, SourceSpec],
        resolver: PathResolver,
        progress: Callable[[Progress], None],
        shard_order: ShardOrder = _one_by_one,
    ) -> dict[str, SourceManifest]:
        """Prepare sources for a job that exists; they must fit its batch schema."""
        with explained("the new data"):
            found = _find(sources, resolver)
        return self.prepare_files(batch_schema, found, resolver, progress, shard_order)

    def prepare_files(
        self,
        batch_schema: BatchSchema,
        found: Mapping[str, SourceFiles],
        resolver: PathResolver,
        progress: Callable[[Progress], None],
        shard_order: ShardOrder = _one_by_one,
    ) -> dict[str, SourceManifest]:
        """The same, from files that have been listed."""
        runner = TaskRunner(self._cache, self._workers, progress)
        with explained("the new data"):
            manifests = self._prepare(runner, batch_schema, found, resolver, shard_order)
            return _fit(runner, batch_schema, manifests)

    def fetch(
        self,
        batch_schema: BatchSchema,
        source: str,
        stream: StreamManifest,
        numbers: Sequence[int],
        resolver: PathResolver,
        progress: Callable[[Progress], None],
    ) -> list[HeldShard]:
        """Return some shards of a streamed source, preparing those that are not on disk."""
        runner = TaskRunner(self._cache, self._workers, progress)
        with explained(f"source {source!r}"):
            return self._streamer(runner, batch_schema, resolver).fetch(source, stream, numbers)

    def rebuild(
        self,
        batch_schema: BatchSchema,
        source: PinnedSource,
        resolver: PathResolver,
        progress: Callable[[Progress], None],
    ) -> None:
        """Build the entries of a stored job's source that are missing or marked as damaged."""
        runner, name = TaskRunner(self._cache, self._workers, progress), source.name

        def build_shards(spec: SourceSpec, files: list[InputFile]) -> list[ManifestFile]:
            found = {name: SourceFiles(spec, {"": files}, {})}
            made = self._build_shards(runner, batch_schema, found)
            return [made[name, file] for file in files]

        if self._cached_only and not all(self._cache.has(*entry) for entry in source.entries):
            raise DataError(f"source {name!r}: {_NOT_REBUILT}")
        build = partial(self._build, runner, "packing")
        with about(name), explained("its files"):
            Rebuilder(self._cache, batch_schema, source, resolver, build_shards, build).run()

    def rebuild_tokenizer(
        self,
        batch_schema: BatchSchema,
        source: str,
        resolver: PathResolver,
        progress: Callable[[Progress], None],
    ) -> None:
        """Copy a stored job's tokenizer into the cache again, if that lacks it."""
        key, shaping = batch_schema.tokenizer_key, batch_schema.shaping
        if key is None or key == BYTES or self._cache.touch("tokenizers", key):
            return
        if self._cached_only:
            raise DataError(f"the tokenizer: {_NOT_REBUILT}")
        with explained("the tokenizer"):
            _pin_tokenizer(
                TaskRunner(self._cache, self._workers, progress), shaping, resolver, source
            )
        if not self._cache.has("tokenizers", key):
            raise DataError(
                f"The tokenizer {shaping.tokenizer} or its chat template has changed since the job "
                "was made. Put it back as it was, or make a new job."
            )

    def close(self) -> None:
        """Kill the workers. Calls in progress, and later ones, raise DataError."""
        self._workers.shutdown(cancel_futures=True)

    def _streamer(
        self, runner: TaskRunner, batch_schema: BatchSchema, resolver: PathResolver
    ) -> Streamer:
        build = partial(self._build, runner, "streaming")
        return Streamer(
            self._cache, self._stream_cache, batch_schema, resolver, build, self._fast_tokenizer
        )

    def _prepare(
        self,
        runner: TaskRunner,
        batch_schema: BatchSchema,
        found: Mapping[str, SourceFiles],
        resolver: PathResolver,
        shard_order: ShardOrder,
    ) -> dict[str, SourceManifest]:
        """Of a streamed source, only the evaluation set is prepared whole."""
        streamed = {name: source for name, source in found.items() if source.spec.streaming}
        whole = {name: source for name, source in found.items() if name not in streamed}
        whole |= {
            n: SourceFiles(s.spec, s.evaluation, {}) for n, s in streamed.items() if s.evaluation
        }
        manifests = self._prepare_whole(runner, batch_schema, whole)
        for name, source in streamed.items():
            files = source.training[""]
            streamer = self._streamer(runner, batch_schema, resolver)
            windows, held = shard_order(name, len(files)), manifests.get(name)
            manifests[name] = streamer.manifest(name, source.spec, files, windows, held)
        return reviewed(self._cache, found, manifests)

    def _prepare_whole(
        self, runner: TaskRunner, batch_schema: BatchSchema, found: Mapping[str, SourceFiles]
    ) -> dict[str, SourceManifest]:
        files_by_input = self._build_shards(runner, batch_schema, found)
        pending: dict[str, PendingSource] = {}
        parents: dict[str, str] = {}
        for name, source in found.items():
            training, evaluation = (
                {
                    part: [files_by_input[name, file] for file in files]
                    for part, files in parts.items()
                }
                for parts in (source.training, source.evaluation)
            )
            with about(name):
                made = pending_parts(
                    self._cache, batch_schema.shaping, source.spec, training, evaluation
                )
            for part, made_part in made.items():
                final = f"{name}/{part}" if source.spec.expand else name
                if pending.setdefault(final, made_part) is not made_part:
                    raise DataError(f"`expand` makes a second source {final!r}. Rename one.")
                if source.spec.expand:
                    parents[final] = name
        self._build_layouts(runner, pending, parents)
        manifests = {}
        for name, each in pending.items():
            with about(name):
                manifests[name] = finish(self._cache, each, parents.get(name))
        return manifests

    def _build_shards(
        self, runner: TaskRunner, batch_schema: BatchSchema, found: Mapping[str, SourceFiles]
    ) -> dict[tuple[str, InputFile], ManifestFile]:
        inputs = []
        for name, source in found.items():
            with about(name):
                inputs += [
                    (name, f, shard_config(batch_schema, source.spec, f, self._fast_tokenizer))
                    for f in source.files
                ]
        local = [(name, file) for name, file, _ in inputs if not file.is_remote]
        hashing = [Task(name, f.name, f.size, partial(hash_file, f)) for name, f in local]
        contents = dict(zip(local, runner.hash(hashing), strict=True))

        def download() -> dict[tuple[str, InputFile], FileHash]:
            self._build(runner, "downloading", remote.missing(self._cache, inputs))
            return {
                (n, f): contents.get((n, f)) or remote.noted(self._cache, f) for n, f, _ in inputs
            }

        hashes = download()
        reused = {find_shard(self._cache, hashes[n, f], config): n for n, f, config in inputs}
        if find_damage(runner, "shards", reused):
            hashes = download()
        missing: dict[str, Task[object]] = {}
        for name, file, config in inputs:
            if not find_shard(self._cache, content := hashes[name, file], config):
                work = partial(build_shard, self._cache, file, content, config)
                missing.setdefault(content.key(config), Task(name, file.name, file.size, work))
        self._build(runner, "reading", missing.values())
        return {
            (name, file): _manifest_file(self._cache, file, hashes[name, file], config)
            for name, file, config in inputs
        }

    def _build_layouts(
        self, runner: TaskRunner, pending: Mapping[str, PendingSource], parents: Mapping[str, str]
    ) -> None:
        layouts = [
            (parents.get(name, name), each.layout)
            for name, source in pending.items()
            for each in (source, source.eval)
            if each and each.layout.needs_layout
        ]
        find_damage(runner, "layouts", {layout.key: name for name, layout in layouts})
        missing: dict[str, Task[None]] = {}
        for name, layout in layouts:
            if not has_layout(self._cache, layout):
                size = sum(_size(self._cache, shard) for shard in layout.shards)
                work = partial(build_layout, self._cache, layout)
                missing.setdefault(layout.key, Task(name, "its samples", size, work))
        self._build(runner, "packing", missing.values())

    def _build(self, runner: TaskRunner, stage: str, missing: Iterable[Task[Any]]) -> None:
        # The largest go first, so that the stage does not end on one busy worker.
        tasks = sorted(missing, key=lambda task: -task.size)
        if tasks and self._cached_only:
            raise DataError(
                f"source {tasks[0].source!r}: the cache {self._cache.root} lacks "
                f"{tasks[0].subject}, and this server does not prepare data. "
                "Run `feedline prepare` on the job file with the same --cache."
            )
        runner.run(stage, tasks)


def _find(sources: Mapping[str, SourceSpec], resolver: PathResolver) -> dict[str, SourceFiles]:
    found = {}
    for name, spec in sources.items():
        with about(name):
            found[name] = SourceFiles.find(spec, resolver)
    return found


def _pin_tokenizer(
    runner: TaskRunner, sample_spec: SampleSpec, resolver: PathResolver, source: str, files: int = 0
) -> PinnedTokenizer | None:
    """Meanwhile, workers start for the files that are to be read."""
    if (name := sample_spec.tokenizer) is None or name == BYTES:
        return PINNED_BYTES if name else None
    origin, overrides = resolver.tokenizer(name), resolver.chat_settings(sample_spec)
    runner.progress(Progress(source, "loading the tokenizer", 0, 0))
    future = runner.workers.submit_without_torch(pin_tokenizer, runner.cache, origin, overrides)
    runner.workers.start_workers(files)
    try:
        return future.result()
    finally:
        runner.workers.check_open()


def _manifest_file(
    cache: Cache, file: InputFile, content: FileHash, config: ShardConfig
) -> ManifestFile:
    if (key := find_shard(cache, content, config)) is None:
        raise cache.lost("shards", content.key(config))
    return manifest_file(file, content, config, key)


def _size(cache: Cache, shard: str) -> int:
    return size_of(cache.folder("shards", shard))


def _fit(
    runner: TaskRunner, batch_schema: BatchSchema, manifests: Mapping[str, SourceManifest]
) -> dict[str, SourceManifest]:
    """Columns are checked from the schemas, and values wherever serving will have to cast."""
    cache, wanted = runner.cache, batch_schema.arrow_schema()
    files: dict[ManifestFile, str] = {}
    for name, manifest in manifests.items():
        with about(name):
            check_columns(batch_schema, decode_schema(manifest.row_schema))
            if manifest.eval:
                _check_eval(batch_schema, manifest.eval)
        files |= dict.fromkeys(
            manifest.files + (manifest.eval.files if manifest.eval else ()), manifest.parent or name
        )
    tasks = []
    for file, name in files.items():
        meta = cache.meta("shards", file.shard)
        several = len(meta["parts"]) > 1
        if any(several or f.type != wanted.field(f.name).type for f in served_schema(meta)):
            work = partial(check_values, cache, file.path, file.shard, batch_schema)
            tasks.append(Task(name, file.path, _size(cache, file.shard), work))
    runner.run("checking", tasks)
    return {name: in_buckets(batch_schema, manifest) for name, manifest in manifests.items()}


def _check_eval(batch_schema: BatchSchema, manifest: SourceManifest) -> None:
    try:
        check_columns(batch_schema, decode_schema(manifest.row_schema))
    except DataError as error:
        raise DataError(f"`eval_path` must fit the training data: {error}") from error
