"""A preview of a source for `feedline check`, which takes no longer for a huge one.

The start of its first and last file goes through the very code that prepares shards, so what is
shown, and what goes wrong, is what a real preparation would meet there.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from feedline_server.data import formats
from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import BatchSchema
from feedline_server.data.cache.shard_files import GROUP, IDS, LABEL, MASK, TARGET, ShardReader
from feedline_server.data.datasets.records import answer_text, record_text
from feedline_server.data.executors.runner import explained
from feedline_server.data.files.download import local_copy
from feedline_server.data.files.resolve import PathResolver
from feedline_server.data.formats import Chunk, InputFile
from feedline_server.data.prepare.batch_schema import check_answers, draft_schema
from feedline_server.data.prepare.cut_warnings import cut_warnings, has_masks
from feedline_server.data.prepare.expand import packing_config
from feedline_server.data.prepare.source_files import SourceFiles
from feedline_server.data.preprocess.build_shard import build_shard, hash_file
from feedline_server.data.preprocess.config import ShardConfig, shard_config
from feedline_server.data.tokenization.tokenizer import BYTES, PINNED_BYTES, decode, pin_tokenizer
from feedline_server.errors import DataError
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec

_SHOWN = 400


class SourcePreview(BaseModel):
    """What `feedline check` shows of one source."""

    source: str
    files: int = 0
    bytes: int = 0
    columns: dict[str, str] = {}
    """Those of the first file, with their types, whether or not they are used."""
    classes: list[str] = []
    sample: str | None = None
    labelled: str | None = None
    """The parts of the sample that are trained on, or its target or label. None if all is."""
    skipped: dict[str, int] = {}
    warnings: list[str] = []
    problem: str | None = None


def trial_schema(cache: Cache, sample_spec: SampleSpec, resolver: PathResolver) -> BatchSchema:
    if (name := sample_spec.tokenizer) is None or name == BYTES:
        return draft_schema(cache, sample_spec, PINNED_BYTES if name else None)
    pinned = pin_tokenizer(cache, resolver.tokenizer(name), resolver.chat_settings(sample_spec))
    return draft_schema(cache, sample_spec, pinned)


def preview_source(
    cache: Cache, batch_schema: BatchSchema, name: str, spec: SourceSpec, resolver: PathResolver
) -> SourcePreview:
    """`cache` is for throwing away: it is left with shards of the files' starts."""
    found, skipped = SourcePreview(source=name), Counter[str]()
    try:
        with explained("it"):
            source = SourceFiles.find(spec, resolver)
            spec, found.warnings = source.spec, list(source.warnings)
            files = [file for part in source.training.values() for file in part]
            held = [file for part in source.evaluation.values() for file in part]
            found.files = sum(len(file.members) if file.index else 1 for file in files)
            found.classes = list(source.classes)
            found.bytes = sum(file.size for file in files)
            for file in [*_ends(files), *_ends(held)]:
                config = shard_config(batch_schema, spec, file)
                with local_copy(file, cache.root, lambda _: None) as local:
                    found.columns = found.columns or _columns(local, config)
                    shard = _build(cache, local, config)
                meta = cache.meta("shards", shard)
                skipped.update(meta["skipped"])
                cuts = _cut_warnings(cache, batch_schema.shaping, spec, shard)
                found.warnings = sorted({*found.warnings, *meta["warnings"], *cuts})
                if found.sample is None:
                    found.sample, found.labelled = _sample(cache, batch_schema, shard)
            answer = "target" if spec.target else spec.label and "label"
            check_answers(batch_schema.shaping, {name: answer})
    except DataError as error:
        found.problem = str(error)
    found.skipped = dict(skipped)
    return found


def _ends(files: list[InputFile]) -> list[InputFile]:
    return [replace(file, start_only=True) for file in dict.fromkeys(files[:1] + files[-1:])]


def _build(cache: Cache, file: InputFile, config: ShardConfig) -> str:
    return build_shard(cache, file, hash_file(file, lambda _: None), config, lambda _: None)


def _cut_warnings(cache: Cache, sample_spec: SampleSpec, spec: SourceSpec, shard: str) -> list[str]:
    is_masked = not spec.streaming and has_masks(cache, [shard])
    return cut_warnings(cache, [shard], packing_config(sample_spec, spec, is_masked=is_masked))


def _columns(file: InputFile, config: ShardConfig) -> dict[str, str]:
    chunks = formats.read(file, replace(config.options, columns=None))
    return {name: _type(chunk, name) for chunk in chunks for name in chunk.columns}


def _type(chunk: Chunk, name: str) -> str:
    column = chunk.columns[name]
    try:
        return str((pa.array(column) if isinstance(column, list) else column).type)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return "mixed"


def _sample(cache: Cache, batch_schema: BatchSchema, shard: str) -> tuple[str | None, str | None]:
    for _, _, batch in ShardReader(cache, [shard]):
        record: dict[str, Any] = batch.slice(0, 1).to_pylist()[0]
        record.pop(GROUP, None)
        if IDS not in record:
            return _shorten(record_text(record)), None
        labelled = _labelled(cache, batch_schema, record)
        text = decode(cache, batch_schema.tokenizer_key, record[IDS])
        return _shorten(text), labelled and _shorten(labelled)
    return None, None


def _labelled(cache: Cache, batch_schema: BatchSchema, record: dict[str, Any]) -> str | None:
    if TARGET in record or LABEL in record:
        return answer_text(cache, batch_schema, record)
    if record.get(MASK) is None:
        return None
    runs = groupby(zip(record[MASK], record[IDS], strict=True), key=itemgetter(0))
    parts = [[id_ for _, id_ in run] for is_labelled, run in runs if is_labelled]
    return " | ".join(decode(cache, batch_schema.tokenizer_key, ids) for ids in parts) or "nothing"


def _shorten(text: str) -> str:
    """Both ends are kept, since that is where special tokens are."""
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
