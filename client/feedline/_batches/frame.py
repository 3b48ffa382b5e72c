"""A decoded frame: one rank's rows of a few steps, from which batches are cut on demand."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from feedline import _wire
from feedline._batches.tokens import TokenCollator
from feedline._wire import payload_prefix, split_reply
from feedline.errors import InvalidError
from feedline.frames import BatchInfo
from feedline.v1 import feedline_pb2 as pb

_Maker = Callable[[int, range], Any]


class Frame:
    """One rank's rows of the steps from `start` to before `stop`.

    A message for each step would cost more than a small batch does, so steps travel together and
    stay in the received buffer. `batch` copies some rows out: token fields as int64 [rows, sequence
    length], other columns as arrays [rows, ...] or lists. The prefetch thread builds it, and the
    training thread or the BatchPipeline's threads read it.
    """

    def __init__(
        self, header: pb.Frame, payload: memoryview, fields: Sequence[str], names: Sequence[str]
    ) -> None:
        self.rows = list(header.rows)
        self.start, self.stop = header.first_step, header.first_step + len(self.rows)
        self.history, self.epoch, self.seed = header.history, header.epoch, header.seed
        self.fields, self._payload = fields, payload
        self.source_names = list(header.source_names) or names
        self._header, self._first_rows = header, [0, *accumulate(self.rows)]
        makers: dict[str, _Maker] = {}
        self._collator, self._has_answers = None, False
        if header.HasField("grid"):
            tokens = self._collator = TokenCollator(header.grid, self.rows, payload, header.valid)
            makers |= {name: getattr(tokens, name) for name in _wire.FIELDS}
        if header.columns_offset or not makers.keys() >= set(fields):
            from feedline._batches.columns import read_columns  # Token jobs need not pay for Arrow.

            for name, slicer in read_columns(payload[header.columns_offset :]).items():
                makers[name] = partial(_cut, slicer, self._first_rows)
                self._has_answers |= name == "labels"
        self._makers = [(name, makers[name]) for name in fields]

    def batch(self, step: int, rows: range, *, shift: bool = False) -> dict[str, Any]:
        """Return some rows of a step, in arrays and lists of their own."""
        makers = self._shifted_makers if shift else self._makers
        return {name: make(step - self.start, rows) for name, make in makers}

    def flat_batch(self, step: int, rows: range, *, shift: bool, fixed: bool) -> dict[str, Any]:
        """Return some rows of a step with their tokens in one row."""
        if not self.fields:
            return {}
        if self._collator and self._has_answers:
            raise InvalidError(
                "flatten would join rows that each have their own `target` or `label`. Remove it."
            )
        if (tokens := self._collator) is None or not self._header.grid.pieces:
            raise InvalidError(
                "flatten needs a job in a token mode, and labels or position_ids among the fields."
            )
        index = step - self.start
        extras = {n: make(index, rows) for n, make in self._makers if n not in _wire.FIELDS}
        labels = (tokens.shifted_labels if shift else tokens.labels)(index, rows)
        flatten = tokens.flattened_to_capacity if fixed else tokens.flattened
        flat = flatten(index, rows, labels) | extras
        return {
            n: value for n, value in flat.items() if n in self.fields or n not in _wire.FIELDS[:2]
        }

    @cached_property
    def _shifted_makers(self) -> list[tuple[str, _Maker]]:
        if not self.fields:
            return []
        if (tokens := self._collator) is None:
            raise InvalidError(
                "shift needs a job in a token mode, such as `mode: pack`. Remove it."
            )
        if self._has_answers:
            raise InvalidError(
                "shift predicts a row's own next tokens, but this job's labels are a `target` or a "
                "`label`. Remove it."
            )
        return [(n, tokens.shifted_labels if n == "labels" else make) for n, make in self._makers]

    def begins_epoch(self, step: int) -> bool:
        """Tell whether a step is an epoch's first, unless a change there says otherwise."""
        return self.epoch.length > 0 and (step - self.epoch.start) % self.epoch.length == 0

    @cached_property
    def totals(self) -> dict[int, int]:
        """By step, the labelled tokens over all ranks."""
        return dict(enumerate(self._header.labelled, self.start))

    def has_total(self, step: int) -> bool:
        """Tell whether a step's total is known, or does not apply."""
        return not self._header.skipped_labelled or step in self.totals

    def to_bytes(self) -> bytes:
        """Return the frame as a reply that depends on no other."""
        reply = pb.ReadReply(frame=self._header)
        reply.frame.source_names[:] = self.source_names
        return b"".join(
            [payload_prefix(len(self._payload)), self._payload, reply.SerializeToString()]
        )

    @classmethod
    def from_bytes(cls, data: bytes, fields: Sequence[str]) -> "Frame":
        """Read what `to_bytes` gave."""
        reply, payload = split_reply(data)
        return cls(reply.frame, payload, fields, ())

    def info(self, step: int, rows: range) -> BatchInfo:
        """Describe some rows of a step."""
        header, index = self._header, step - self.start
        own = slice(self._first_rows[index] + rows.start, self._first_rows[index] + rows.stop)
        sources = np.frombuffer(header.sources, "<u4")[own]
        return BatchInfo(
            step,
            sources=[self.source_names[source] for source in sources.tolist()],
            valid=np.frombuffer(header.valid[own] or b"\1" * len(rows), bool).copy(),
            tokens=self.totals.get(step),
        )


def _cut(slicer: Callable[[int, int], Any], first_rows: list[int], step: int, rows: range) -> Any:
    return slicer(first_rows[step] + rows.start, first_rows[step] + rows.stop)
