"""A file's records after `where`, `transform` and the casts of `columns`, in that order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from feedline_server.data.cache.shard_files import GROUP
from feedline_server.data.formats import Chunk
from feedline_server.data.formats.findings import Findings
from feedline_server.data.preprocess import filter_cast
from feedline_server.data.preprocess.columns import (
    NAN_IS_NULL,
    NamedColumns,
    is_nan,
    names_in,
    nan_as_null,
    with_optional,
)
from feedline_server.data.preprocess.config import ShardConfig
from feedline_server.errors import DataError
from feedline_server.spec.column_types import parse_type
from feedline_server.util.text import suggest


class RecordPipeline:
    """Filters, transforms and casts one file's records in a worker, and counts those left out."""

    def __init__(self, file: str, config: ShardConfig) -> None:
        self._file, self._config = file, config
        self.findings = Findings(config.options.skip_bad, config.fast_tokenizer)
        self.skipped = self.findings.skipped
        self.absent: dict[str, str] = {}
        """For each column that this file lacks and another may have, the error if none does.

        It is empty for a file without records, which tells nothing either way.
        """
        self.columns = NamedColumns(config.folders)
        self._has_records = False

    def select(self, chunks: Iterable[Chunk], on_bytes: Callable[[int], None]) -> Iterator[Chunk]:
        config = self._config
        chunks = self._filtered(self._counted(chunks, on_bytes))
        if config.transform:
            chunks = config.transform.apply(chunks)
        beside = [*config.casts, *filter(None, [config.group])]
        for _, chunk in self._with_columns(chunks, beside, config.encoder.columns):
            yield self._finish(chunk)
        if not self._has_records:
            self.absent = dict.fromkeys([*config.where, *beside], "")

    def _counted(self, chunks: Iterable[Chunk], on_bytes: Callable[[int], None]) -> Iterator[Chunk]:
        for chunk in chunks:
            self.skipped.update(chunk.skipped)
            self.findings.warnings |= chunk.findings.warnings
            self.findings.corrections |= chunk.findings.corrections
            if len(chunk.rows):
                self._has_records = True
                yield replace(chunk, findings=self.findings)
            on_bytes(chunk.done)

    def _filtered(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """A nested column or a folder that only `where` names is not passed on."""
        for chunk, named in self._with_columns(chunks, list(self._config.where)):
            bad, kept = self.skipped["bad"], named
            for name, condition in self._config.where.items():
                kept = kept.take(filter_cast.matching(kept, name, condition))
            rejected = self.skipped["bad"] - bad
            self.skipped["filtered"] += len(chunk.rows) - len(kept.rows) - rejected
            if len(kept.rows):
                yield replace(kept, columns={name: kept.columns[name] for name in chunk.columns})
        self.findings.warnings.update(
            f"A file has no column {name!r}, so `where` takes it for null in all its records. "
            "If that file spells the name otherwise, rename the column."
            for name in self.absent
        )

    def _with_columns(
        self, chunks: Iterable[Chunk], beside: Sequence[str], trained: Sequence[str] = ()
    ) -> Iterator[tuple[Chunk, Chunk]]:
        """Yield each chunk, and the same with these columns. One that no record has is a slip."""
        optional = {name: name[:-1] for name in trained if name.endswith("?")}
        unseen = dict.fromkeys([*trained, *beside])
        offered: dict[str, None] | None = None
        for chunk in chunks:
            optional = {name: own for name, own in optional.items() if name not in chunk.columns}
            named = self.columns.add(chunk, [*trained, *beside, *optional.values()])
            unseen = {
                name: None for name in unseen if optional.get(name, name) not in named.columns
            }
            if unseen:
                offered = (offered or {}) | dict.fromkeys(names_in(chunk))
            yield chunk, with_optional(named, optional)
        if offered is None:
            return
        for name in unseen:
            hint = suggest(name, offered)
            cause = f"{self._file} has no column {name!r}. {hint}"
            if name in optional:
                self.findings.warnings.add(
                    f"A file has no column {optional[name]!r}, so {{{name}}} is empty in all its "
                    f"records. If that is a slip, correct the template. {hint}"
                )
            elif name in trained:
                raise DataError(
                    f"{cause} Name the columns to train on with the source's `text`, `tokens`, "
                    "`messages`, or `prompt` and `completion`."
                )
            else:
                self.absent[name] = cause

    def _without_nan(self, chunk: Chunk) -> Chunk:
        """A column that is only served keeps its NaN, as a float may."""
        needed, casts = self._config.encoder.columns, self._config.casts
        by_name = (name for name in self._config.encoder.optional_columns if name not in casts)
        nulled = nan_as_null(chunk, [*needed, *by_name])
        if nulled is not chunk:
            records = zip(*map(chunk.values, needed), strict=True)
            if any(None not in values and any(map(is_nan, values)) for values in records):
                self.findings.corrections.add(NAN_IS_NULL)
        return nulled

    def _finish(self, chunk: Chunk) -> Chunk:
        for name, kind in self._config.casts.items():
            if kind is not None:
                chunk = filter_cast.with_cast(chunk, name, parse_type(kind))
        if (group := self._config.group) is None:
            return self._without_nan(chunk)
        chunk = replace(chunk, columns={**chunk.columns, GROUP: chunk.values(group)})
        chunk = filter_cast.with_cast(chunk, GROUP, pa.string())
        named = [index for index, value in enumerate(chunk.values(GROUP)) if value]
        self.skipped["null"] += len(chunk.rows) - len(named)
        return self._without_nan(chunk.take(named))
