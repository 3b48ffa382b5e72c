"""The unit of preparation: one input file becomes one cache entry, wherever the task runs."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa
import xxhash

from . import documents, readers
from .cache import Cache, Meta, digest
from .documents import Rows
from .errors import DataError
from .parts import IDS, PartWriter
from .pins import Contract
from .readers import Chunk, InputFile, ReadOptions, npy
from .spec import SourceSpec, TextUnit, suggest
from .template import Template
from .tokenizing import Ragged, open_tokenizer

Report = Callable[[int], None]
"""Told how many bytes of a task are done."""

_Kept = tuple[Rows, dict[str, pa.Array]]
_ENCODERS = 2  # one batch is in the tokenizer's threads while another's ids are collected


@dataclass(frozen=True)
class Recipe:
    """Exactly what, beside its content, shapes a file's shard."""

    format: str
    text_unit: TextUnit = "line"
    text: str | None = None
    tokens: str | None = None
    tokenizer: str | None = None
    eos_id: int | None = None

    @property
    def columns(self) -> tuple[str, ...] | None:
        if self.tokens is not None:
            return (self.tokens,)
        return None if self.text is None else Template(self.text).columns


def recipe_for(contract: Contract, spec: SourceSpec, file: InputFile) -> Recipe:
    unit = spec.text_unit if file.format == "text" else "line"
    tokens = npy.COLUMN if file.format == "npy" else spec.tokens
    if tokens is not None and contract.shaping.mode == "rows":
        raise DataError(f"token ids ({file.name}) need a token mode. Set `mode: pack`.")
    if tokens is not None and spec.text is not None:
        raise DataError(f"{file.name} holds token ids, not text. Remove `text`.")
    if tokens is not None or contract.shaping.mode == "rows":
        return Recipe(file.format, unit, spec.text, tokens)
    if contract.tokenizer_key is None:
        raise DataError(
            f"{file.name} is read as text, and the job has no `tokenizer`. Set one (`bytes` is "
            "built in), or name a column of ids with `tokens`."
        )
    if contract.eos_id is None:
        raise DataError("the tokenizer names no end-of-document token. Set the job's `eos_id`.")
    text = spec.text or "text"
    return Recipe(file.format, unit, text, None, contract.tokenizer_key, contract.eos_id)


@dataclass(frozen=True)
class Content:
    """A file's hash, and the stamp by which a write since then is noticed."""

    hash: str
    stamp: tuple[int, ...]

    def key(self, recipe: Recipe) -> str:
        # Settings left unset are left out, so that a new setting changes no existing key.
        return digest(self.hash, {k: v for k, v in asdict(recipe).items() if v is not None})


def _stamp(file: InputFile) -> tuple[int, ...]:
    status = file.path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_file(file: InputFile, report: Report) -> Content:
    stamp, hasher = _stamp(file), xxhash.xxh3_128()
    with file.path.open("rb") as stream:
        while block := stream.read(4 << 20):
            hasher.update(block)
            report(stream.tell())
        if not stream.tell():
            raise DataError(f"{file.name} is empty. Fill it, or leave it out of `path`.")
    return Content(hasher.hexdigest(), stamp)


def build_shard(
    cache: Cache, file: InputFile, content: Content, recipe: Recipe, report: Report
) -> None:
    def write(folder: Path) -> Meta:
        writer, tokens = PartWriter(folder), 0
        skipped: Counter[str] = Counter()
        for rows, columns in _keep(cache, _chunks(file, recipe, skipped, report), recipe, skipped):
            try:
                writer.add(rows, columns)
            except DataError as error:
                raise DataError(f"{file.name}, from row {rows[0]} on: {error}") from error
            if recipe.tokens or recipe.tokenizer:
                tokens += len(columns[IDS].values)
        if _stamp(file) != content.stamp:
            raise DataError(f"{file.name} changed while it was read. Try again once it is whole.")
        return writer.finish() | {"tokens": tokens, "skipped": +skipped}

    cache.build("shards", content.key(recipe), write)


def _chunks(
    file: InputFile, recipe: Recipe, skipped: Counter[str], report: Report
) -> Iterator[Chunk]:
    """The file's records. A column that none of them has is a slip, not a run of nulls."""
    seen: dict[str, None] = {}
    any_record = False
    for chunk in readers.read(file, ReadOptions(recipe.columns, recipe.text_unit)):
        skipped.update(chunk.skipped)
        if len(chunk.rows):
            any_record = True
            seen |= dict.fromkeys(chunk.columns)
            yield chunk
        report(chunk.done)
    for name in recipe.columns or ():
        if any_record and name not in seen:
            raise DataError(
                f"{file.name} has no column {name!r}. {suggest(name, seen)} "
                "The source's `text` or `tokens` names the columns to train on."
            )


def _keep(
    cache: Cache, chunks: Iterator[Chunk], recipe: Recipe, skipped: Counter[str]
) -> Iterator[_Kept]:
    if recipe.tokens is not None:
        ids = (documents.token_ids(chunk, recipe.tokens, skipped) for chunk in chunks)
        return ((rows, documents.id_column(ragged)) for rows, ragged in ids)
    if recipe.text is None:
        return ((chunk.rows, documents.all_columns(chunk)) for chunk in chunks)
    template = Template(recipe.text)
    texts = (documents.texts(chunk, template, skipped) for chunk in chunks)
    if recipe.tokenizer is None or recipe.eos_id is None:
        return ((rows, {"text": pa.array(text, pa.string())}) for rows, text in texts)
    encoded = _encode(cache, recipe.tokenizer, recipe.eos_id, texts)
    return ((rows, documents.id_column(ragged)) for rows, ragged in encoded)


def _encode(
    cache: Cache, key: str, eos_id: int, texts: Iterator[tuple[Rows, list[str]]]
) -> Iterator[tuple[Rows, Ragged]]:
    """Tokenize in the background, so that the cores stay busy while this thread reads."""
    tokenizer = open_tokenizer(cache, key)
    pending: deque[tuple[Rows, Future[Ragged]]] = deque()
    with ThreadPoolExecutor(_ENCODERS) as threads:
        for rows, batch in texts:
            pending.append((rows, threads.submit(tokenizer.encode, batch, eos_id)))
            if len(pending) > _ENCODERS:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for rows, future in pending:
            yield rows, future.result()
