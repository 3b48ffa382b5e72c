"""From source specs to pins: hash the files, build the shards that are missing, form samples."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from .access import Access
from .cache import Cache
from .contract import check_columns, check_values, draft_contract, unify_named, with_columns
from .errors import DataError
from .layout import build_layout, layout_key, token_type
from .pins import Contract, Pin, PinnedFile, Progress, decode_schema, encode_schema
from .readers import InputFile
from .shards import Recipe, build_shard, hash_file, recipe_for
from .shaping import Shaping
from .spec import SourceSpec
from .stage import Runner, Task, about, explained
from .tokenizing import BYTES, pin_tokenizer
from .workers import Workers


class Preparer:
    """Fills the cache in worker processes. Its methods block, and threads may share it."""

    def __init__(self, cache: Cache, workers: int | None = None) -> None:
        self._cache = cache
        self._workers = Workers(workers)

    def prepare_job(
        self,
        shaping: Shaping,
        sources: Mapping[str, SourceSpec],
        access: Access,
        progress: Callable[[Progress], None],
    ) -> tuple[Contract, dict[str, Pin]]:
        """Prepare a new job's sources, and settle what its batches look like."""
        runner = Runner(self._cache, self._workers, progress)
        with explained("the job's data"):
            files = _find(sources, access)
            tokenizer = _pin_tokenizer(runner, shaping.tokenizer, access, next(iter(sources)))
            contract = draft_contract(self._cache, shaping, tokenizer)
            pins = _prepare(runner, contract, sources, files)
            if shaping.mode == "rows":
                contract = with_columns(contract, pins)
                _check_fit(runner, contract, pins)
            return contract, pins

    def prepare_more(
        self,
        contract: Contract,
        sources: Mapping[str, SourceSpec],
        access: Access,
        progress: Callable[[Progress], None],
    ) -> dict[str, Pin]:
        """Prepare sources for a job that exists; they must fit its contract."""
        runner = Runner(self._cache, self._workers, progress)
        with explained("the new data"):
            pins = _prepare(runner, contract, sources, _find(sources, access))
            if contract.shaping.mode == "rows":
                _check_fit(runner, contract, pins)
            return pins

    def close(self) -> None:
        """Kill the workers. Calls in progress, and later ones, raise DataError."""
        self._workers.shutdown(cancel_futures=True)


def _find(sources: Mapping[str, SourceSpec], access: Access) -> dict[str, list[InputFile]]:
    files = {}
    for name, spec in sources.items():
        with about(name):
            files[name] = access.files(spec)
    return files


def _pin_tokenizer(runner: Runner, name: str | None, access: Access, source: str) -> str | None:
    if name is None or name == BYTES:
        return name
    origin = access.tokenizer(name)
    runner.progress(Progress(source, "loading the tokenizer", 0, 0))
    future = runner.workers.submit(pin_tokenizer, runner.cache, origin)
    try:
        return future.result()
    finally:
        runner.workers.check_open()


def _prepare(
    runner: Runner,
    contract: Contract,
    sources: Mapping[str, SourceSpec],
    files: Mapping[str, list[InputFile]],
) -> dict[str, Pin]:
    inputs: list[tuple[str, InputFile, Recipe]] = []
    for name, spec in sources.items():
        with about(name):
            inputs += [(name, file, recipe_for(contract, spec, file)) for file in files[name]]
    pins = {}
    for name, pinned in _build_shards(runner, inputs).items():
        with about(name):
            pins[name] = _pin(runner.cache, contract.shaping, pinned)
    if contract.shaping.seq_len is not None:
        return _pack(runner, contract.shaping.seq_len, pins)
    return pins


def _build_shards(
    runner: Runner, inputs: list[tuple[str, InputFile, Recipe]]
) -> dict[str, list[PinnedFile]]:
    hashing = [Task(name, f.name, f.size, partial(hash_file, f)) for name, f, _ in inputs]
    pinned: dict[str, list[PinnedFile]] = {}
    missing: dict[str, Task[None]] = {}
    for (name, file, recipe), content in zip(inputs, runner.run("hashing", hashing), strict=True):
        key = content.key(recipe)
        pinned.setdefault(name, []).append(PinnedFile(path=file.name, shard=key))
        if not runner.cache.has("shards", key):
            work = partial(build_shard, runner.cache, file, content, recipe)
            missing.setdefault(key, Task(name, file.name, file.size, work))
    # The largest go first, so that the stage does not end on one busy worker.
    runner.run("reading", sorted(missing.values(), key=lambda task: -task.size))
    return pinned


def _pin(cache: Cache, shaping: Shaping, files: list[PinnedFile]) -> Pin:
    """The source with one sample a record; a token mode then forms samples its own way."""
    metas = [cache.meta("shards", file.shard) for file in files]
    skipped = sum((Counter(meta["skipped"]) for meta in metas), Counter[str]())
    records = sum(sum(meta["parts"]) for meta in metas)
    if not records:
        reasons = "".join(f", {count} skipped as {why}" for why, count in skipped.items())
        raise DataError(
            f"it is empty ({files[0].path}: no usable record{reasons}). Give it data, or remove it."
        )
    row_schema = None
    if shaping.mode == "rows":
        filled = [(file.path, m) for file, m in zip(files, metas, strict=True) if m["parts"]]
        schema = unify_named((path, decode_schema(meta["schema"])) for path, meta in filled)
        if not schema.names:
            raise DataError(f"the records of {files[0].path} have no columns. Correct `path`.")
        row_schema = encode_schema(schema)
    return Pin(
        fingerprint=layout_key(shaping, [file.shard for file in files]),
        samples=records,
        tokens=sum(meta["tokens"] for meta in metas),
        skipped=dict(skipped),
        files=tuple(files),
        row_schema=row_schema,
    )


def _pack(runner: Runner, seq_len: int, pins: Mapping[str, Pin]) -> dict[str, Pin]:
    cache = runner.cache
    missing: dict[str, Task[None]] = {}
    for name, pin in pins.items():
        if not cache.has("layouts", pin.fingerprint):
            shards = [file.shard for file in pin.files]
            size = pin.tokens * token_type([cache.meta("shards", s) for s in shards]).itemsize
            work = partial(build_layout, cache, pin.fingerprint, shards, seq_len)
            missing.setdefault(pin.fingerprint, Task(name, "its samples", size, work))
    runner.run("packing", list(missing.values()))
    return {
        name: pin.model_copy(
            update={
                "layout": pin.fingerprint,
                "samples": cache.meta("layouts", pin.fingerprint)["samples"],
            }
        )
        for name, pin in pins.items()
    }


def _check_fit(runner: Runner, contract: Contract, pins: Mapping[str, Pin]) -> None:
    """Columns are checked from the schemas, and values wherever serving will have to cast."""
    cache, wanted = runner.cache, contract.arrow_schema()
    tasks = []
    for name, pin in pins.items():
        with about(name):
            check_columns(contract, decode_schema(pin.row_schema))
        for file in pin.files:
            meta = cache.meta("shards", file.shard)
            stored = decode_schema(meta["schema"])
            if len(meta["parts"]) > 1 or any(f.type != wanted.field(f.name).type for f in stored):
                size = sum(p.stat().st_size for p in cache.folder("shards", file.shard).iterdir())
                work = partial(check_values, cache, file.path, file.shard, contract)
                tasks.append(Task(name, file.path, size, work))
    runner.run("checking", tasks)
