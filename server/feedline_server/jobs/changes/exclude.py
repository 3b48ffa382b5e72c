"""Excluding records: from a file's path and rows to its content, which outlasts the path."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedline_server.data import Dataset, ManifestFile
from feedline_server.errors import Invalid
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.state.journal import ChangeEvent, ExcludedRows
from feedline_server.jobs.state.validation import naming_field
from feedline_server.jobs.state.weights import expand_name
from feedline_server.order import Source
from feedline_server.util.text import which_file


class _File(NamedTuple):
    """One of a source's files, and where its records are."""

    source: Source
    partition: str
    number: int
    pinned: ManifestFile


def with_exclusions(
    change: ChangeEvent, asked: Mapping[str, Mapping[str, Sequence[int]]], at: JobAtStep
) -> ChangeEvent:
    """Find the records among the sources as the rest of the change leaves them."""
    if not asked:
        return change
    at.plan.catalog.add([change])
    sources = at.mixture.apply(change.order_change).sources
    found: dict[tuple[str, ManifestFile], list[tuple[str, str]]] = defaultdict(list)
    excluded: dict[str, list[ExcludedRows]] = defaultdict(list)
    for name, listed in asked.items():
        with naming_field(f"exclude.{name}"):
            files = _files(at, [sources[part] for part in expand_name(name, sources)])
            for written, rows in listed.items():
                file = files[which_file(written, files)]
                _check_rows(at, change, file, set(rows))
                found[file.source.family, file.pinned].append((name, written))
    for (family, pinned), keys in found.items():
        where = ExcludedRows(shard=pinned.shard, hash=pinned.hash, asked_as=tuple(keys))
        excluded[family].append(where.model_copy(update={"rows": where.filled(asked).rows}))
    return change.revised(excluded=excluded)


def check_some_left(change: ChangeEvent, at: JobAtStep) -> None:
    """Refuse a resolved change that would exclude all of a source."""
    if not change.excluded:
        return
    phase = at.phase_after(change)
    for family in change.excluded:
        parts = [source for source in phase.sources if source.family == family]
        sizes = (phase.order_of(part, b).size for part in parts for b in range(len(part.sizes)))
        if parts and not any(sizes):
            raise Invalid(
                f"exclude.{family}: this would leave the source with nothing. Remove it instead."
            )


def _files(at: JobAtStep, sources: Iterable[Source]) -> dict[str, _File]:
    files = {}
    for source in sources:
        if source.is_streamed:
            raise Invalid(
                "a streamed source keeps no index of its records, so none can be taken out of its "
                "order. Swap it for the files that it has not read, with a `where` that leaves "
                "them out. By REST or the command line, `skip_steps` passes over their steps."
            )
        for partition, manifest in zip(source.partitions, at.plan.manifests(source), strict=True):
            for number, file in enumerate(manifest.files):
                files[file.path] = _File(source, partition.fingerprint, number, file)
    return files


def _check_rows(at: JobAtStep, change: ChangeEvent, file: _File, rows: set[int]) -> None:
    data: Dataset = at.plan.catalog.dataset(file.source.name, file.partition)
    records = data.records_at(file.number, np.fromiter(rows, np.int64))
    # Only a transform makes several records of a row, so without one the count is proof.
    if len(records) == len(rows) and not _has_transform(at, change, file.source.family):
        return
    if missing := rows - {data.origin(record)[1] for record in records.tolist()}:
        more = f", nor did {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise Invalid(
            f"row {min(missing)} of {file.pinned.path} gave no record{more}: it is past the file's "
            "end, or was filtered or skipped. Rows count from 0, as `inspect` shows them."
        )


def _has_transform(at: JobAtStep, change: ChangeEvent, family: str) -> bool:
    if swapped := change.request.get("sources", {}).get(family):
        return "transform" in swapped
    return at.plan.journal.source_spec(family, at.step)[0].transform is not None
