"""What is in a step, down to file and record."""

from collections.abc import Iterator
from concurrent.futures import wait
from typing import cast

import numpy as np
from pydantic import BaseModel

from feedline_server.data import RowDataset
from feedline_server.data.datasets.records import record_text
from feedline_server.data.datasets.tokens import preview_of
from feedline_server.errors import Conflict, NotFound
from feedline_server.jobs.batches.blocks import Block
from feedline_server.jobs.batches.streamed import ShardNotReady, ShardResolver

_MOST_COUNTS = 2
_MOST_TOKENS, _TOKENS_IN_A_RECORD = 1 << 21, 1 << 11
"""A page of whole text holds about so many tokens. For mode `rows`, a guess at a row's size."""


class RecordPlace(BaseModel):
    """A record of a file, counted from 0."""

    file: str
    row: int
    text: str | None = None
    """With `full`, all that the row holds of it."""
    labelled: list[tuple[int, int]] | None = None
    """The start and stop in `text` of each part that is trained on, counted in code points."""
    answer: str | None = None
    """Its `target` or `label`."""
    tokens: int | None = None
    """With `full`, how many of its tokens the row holds."""
    begins_earlier: bool | None = None
    continues: bool | None = None
    """With `full`, whether its start, and its end, are in other rows."""


_Described = tuple[list[RecordPlace], str]
"""A row's records and its preview."""


class RowReport(BaseModel):
    """Where a row came from."""

    source: str
    epoch: int
    records: list[RecordPlace]
    preview: str
    """The start of its text, which ends in `…` where it is cut."""
    streamed: bool = False
    """Whether its source is, so that its records can be neither found nor excluded."""


class StepReport(BaseModel):
    """A step's rows over all ranks, or a page of them."""

    step: int
    rows: list[RowReport]
    offset: int = 0
    total_rows: int = 0


def step_report(
    shard_resolver: ShardResolver,
    step: int,
    *,
    full: bool = False,
    offset: int = 0,
    limit: int | None = None,
) -> StepReport:
    """Trace each row of a step to its records."""
    block = step_block(shard_resolver, step)
    draws, schema = block.draws, block.split.batch_schema
    width = block.split.seq_len_at(step) or schema.shaping.width or _TOKENS_IN_A_RECORD
    most = max(1, _MOST_TOKENS // width) if full else len(draws.source)
    page = range(len(draws.source))[offset:][: min(limit or most, most)]
    describe = _token_rows if schema.mode.has_tokens else _plain_rows
    rows = [
        RowReport(
            source=block.sources[draws.source[row]].name,
            epoch=draws.epoch[row],
            records=records,
            preview=preview,
            streamed=block.sources[draws.source[row]].is_streamed,
        )
        for row, (records, preview) in zip(page, describe(block, page, full=full), strict=True)
    ]
    return StepReport(step=step, rows=rows, offset=offset, total_rows=len(draws.source))


def _plain_rows(block: Block, page: range, *, full: bool) -> Iterator[_Described]:
    samples = {
        place: (cast(RowDataset, data), sample)
        for data, own, places in block.by_source(block.steps)
        for place, sample in zip(places.tolist(), own.tolist(), strict=True)
    }
    for data, sample in map(samples.__getitem__, page):
        ((file, row),) = data.records(sample)
        record = RecordPlace(file=file, row=row)
        if full:
            stored = data.take(np.array([sample]), block.split.batch_schema.fields).to_pylist()[0]
            record.text = record_text(stored["text"] if list(stored) == ["text"] else stored)
            record.labelled = []
        yield [record], data.preview(sample)


def _token_rows(block: Block, page: range, *, full: bool) -> Iterator[_Described]:
    segments, bounds = block.rows.segments, block.rows.bounds
    for number in page:
        records, texts = [], []
        for at in range(bounds[number], bounds[number + 1]):
            ((data, own, _),) = block.by_file(segments[at : at + 1])
            file, row = data.origin(int(own["record"][0]))
            records.append(record := RecordPlace(file=file, row=row))
            if full:
                (record.text, labelled), record.answer = data.text_of(own), data.answer_of(own)
                record.labelled = labelled if record.answer is None else []
                start, record.tokens = int(own["start"][0]), int(own["length"][0])
                if whole := data.span_of(int(own["record"][0])):
                    record.begins_earlier = whole.start < start
                    record.continues = start + record.tokens < whole.stop
            texts.append((data, own))
        yield records, preview_of(texts)


def step_block(shard_resolver: ShardResolver, step: int) -> Block:
    """Wait for a step's streamed files, but do not read a corpus through to find a distant step."""
    kept: list[object] = []
    first = shard_resolver.job.snapshot
    while True:
        snapshot = shard_resolver.job.snapshot
        plan, end = snapshot.plan, snapshot.plan.end_by(min(step, snapshot.plan.last_step))
        if end is not None or step > plan.last_step:
            last = plan.last_step if end is None else end
            raise NotFound(f"The job has no step {step}: it ends at step {last}.")
        try:
            return Block(plan, shard_resolver.resident(plan, range(step, step + 1), ahead=False))
        except ShardNotReady as not_ready:
            if (
                step >= snapshot.run_state.horizon
                and snapshot.journal.version > first.journal.version + _MOST_COUNTS
            ):
                raise Conflict(
                    f"What is in step {step} depends on streamed files that have not been read "
                    "yet. Ask again when training is closer to it."
                ) from None
            kept[:] = not_ready.kept
            wait([not_ready.awaited.opened])
