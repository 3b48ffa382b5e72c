"""What every layout of tokens offers, however it is stored."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import BatchSchema, SourceManifest
from feedline_server.data.cache.maps import mapped_file
from feedline_server.data.cache.sample_files import BLOCK_TOKENS, SEGMENT, SEGMENTS, take_segments
from feedline_server.data.cache.shard_files import LABEL, TARGET
from feedline_server.data.cache.token_files import count_labelled
from feedline_server.data.datasets.fetching import Extents, as_table, fetch_masks
from feedline_server.data.datasets.records import PREVIEW_CHARACTERS, Records, answer_text, shorten
from feedline_server.data.datasets.segments import Binning, Ints, Rows, Segments
from feedline_server.data.tokenization.tokenizer import decode
from feedline_server.errors import Damaged

_T = TypeVar("_T")
_CONTEXT_IDS = 8


class TokenDataset(ABC):
    """A source's rows of token ids, by sample number. Any thread may read it.

    A row is a list of segments, and a segment is one slice of one of the dataset's token files. A
    file's mask, if some of its tokens are not to be labels, runs beside it and is 0 at those.
    These are views of maps: ask for them again for each frame, as that checks their files.
    """

    has_mask: bool
    """Whether any of its token files has a mask."""
    id_bytes: int
    """The size of its widest ids."""
    is_outdated = False
    """Whether it has met damage. What is built in its place may have another form, so its
    tokens are not read again, and the source must be opened anew."""

    def __init__(
        self,
        cache: Cache,
        batch_schema: BatchSchema,
        manifest: SourceManifest,
        key: str,
        home: Cache,
    ) -> None:
        self._cache, self._home, self._key = cache, home, key
        self._batch_schema, self.manifest = batch_schema, manifest
        self._meta, mapped = cache.meta("layouts", key), partial(mapped_file, cache, "layouts", key)
        self._files = {name: mapped(name) for name in self._meta["sizes"]}

    @abstractmethod
    def rows(self, samples: Ints) -> Rows:
        """Return the segments of these samples."""

    @abstractmethod
    def samples_of(self, records: Ints) -> tuple[Ints, Ints]:
        """Return the record and the sample of each segment that these records have in it."""

    @abstractmethod
    def token_view(self, file: int) -> memoryview:
        """Return the ids of one of its token files."""

    @abstractmethod
    def mask_view(self, file: int) -> memoryview | None:
        """Return a byte for each of those ids, or None if all are labelled."""

    @property
    def pieces(self) -> Segments:
        """In `pack` with `repack`: the documents in file order, cut at `max_piece`.

        Such a dataset has no rows of its own, and its sample numbers are those of its pieces.
        """
        return self._array(SEGMENTS, SEGMENT)

    @property
    def block_tokens(self) -> Ints:
        """In `pack` with `repack`: the tokens in each block of 256 pieces."""
        return self._array(BLOCK_TOKENS, "<i8")

    def cut(self, pieces: Ints, offsets: Ints, lengths: Ints) -> Segments:
        """Return these parts of some pieces."""
        segments = take_segments(self.pieces, pieces)
        partial_ones = np.flatnonzero(segments["length"] != lengths)
        segments["start"] += offsets
        segments["length"] = lengths
        parts = take_segments(segments, partial_ones)
        if mask_of := self.mask_view if self.has_mask else None:
            fetch_masks(parts, mask_of)
        segments["labelled"][partial_ones] = count_labelled(parts, mask_of)
        return segments

    def span_of(self, record: int) -> range | None:
        """Return where all of a record's segments lie in its token file, if that is indexed."""
        return None

    def rebinned(self, key: int, excluded: Ints) -> Binning:
        """In `binpack` with `repack`: one epoch's samples, in which `excluded` records stay put."""
        raise NotImplementedError("only a layout of version 2 can be binned anew")

    def _array(self, name: str, dtype: Any) -> NDArray[Any]:
        return self._files[name].read(as_table, dtype)

    def _guarded(self, read: Callable[..., _T], *arguments: Any) -> _T:
        try:
            if not self.is_outdated:
                return read(*arguments)
        except (Damaged, KeyError) as error:  # A layout of another version has other files.
            self.is_outdated = True
            if isinstance(error, Damaged):
                raise
        raise self._cache.lost("layouts", self._key, "it is being built again")

    @cached_property
    def _records(self) -> Records:
        return Records(self._cache, self._batch_schema, self.manifest)

    def records_at(self, file: int, rows: Ints) -> Ints:
        """Return the records that came from some rows of the manifest's file of this number."""
        return self._records.shards.records_at(file, rows)

    def origin(self, record: int) -> tuple[str, int]:
        """Return the file and the row that a record came from."""
        return self._records.origin(record)

    def take(self, samples: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        """The extra columns of these samples. Each segment of a split document has them all."""
        return self._records.take(self._first_records(samples), columns)

    def each(self, samples: Ints, columns: Sequence[str]) -> list[pa.RecordBatch]:
        """The same, as a batch for each sample."""
        return self._records.each(self._first_records(samples), columns)

    def extents(self, samples: Ints, columns: Sequence[str]) -> list[Extents]:
        """Where the same lie in their files."""
        return self._records.extents(self._first_records(samples), columns)

    def _first_records(self, samples: Ints) -> Ints:
        rows = self.rows(samples)
        records: Ints = rows.segments["record"][rows.bounds[:-1]]
        return records

    def ids(self, segments: Segments) -> list[int]:
        """Return the ids of some segments, end to end."""
        spans = segments[["file", "start", "length"]].tolist()
        views = (self.token_view(file)[start : start + length] for file, start, length in spans)
        return [id_ for view in views for id_ in np.asarray(view).tolist()]

    def records(self, sample: int) -> list[tuple[str, int]]:
        """The file and row of each segment."""
        return list(map(self.origin, self.rows(np.array([sample])).segments["record"].tolist()))

    def preview(self, sample: int) -> str:
        """The start of a sample's text, and its target or label."""
        segments = self.rows(np.array([sample])).segments
        return preview_of([(self, segments[at : at + 1]) for at in range(len(segments))])

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of some ids."""
        return decode(self._home, self._batch_schema.tokenizer_key, ids)

    def text_of(self, segment: Segments) -> tuple[str, list[tuple[int, int]]]:
        """Return one segment's text, and the start and stop of each labelled part of that."""
        ((file, start, length),), ids = (
            segment[["file", "start", "length"]].tolist(),
            self.ids(segment),
        )
        mask = self.mask_view(file)
        labelled = np.ones(length, bool) if mask is None else np.array(mask[start:][:length], bool)
        labelled[0] = False
        edges = np.flatnonzero(np.diff(labelled, prepend=False, append=False)).tolist()
        places = self._characters_before(edges, ids)
        return self.decode(ids), list(zip(places[::2], places[1::2], strict=True))

    def _characters_before(self, edges: list[int], ids: list[int]) -> list[int]:
        """Count the characters before each of some ids, without decoding from the first each time.

        What an id gives depends on a few before it, so each part is decoded after earlier ones.
        """
        bounds, places = [0, *edges], [0]
        for start, stop in pairwise(bounds):
            context = bounds[max(0, bisect_right(bounds, start - _CONTEXT_IDS) - 1)]
            before, after = (len(self.decode(ids[context:end])) for end in (start, stop))
            places.append(places[-1] + after - before)
        return places[1:]

    def answer_of(self, segment: Segments) -> str | None:
        """Return the `target` or `label` of one segment's record, if it has any."""
        if not (names := [n for n in self._batch_schema.required if n in (TARGET, LABEL)]):
            return None
        record = self._records.take(segment["record"], names).to_pylist()[0]
        return answer_text(self._home, self._batch_schema, record)


def preview_of(row: Sequence[tuple[TokenDataset, Segments]]) -> str:
    """Return the start of a row's text and its target or label, given each of its segments."""
    ids: list[int] = []
    for data, segment in row:
        start = segment.copy()
        start["length"] = np.minimum(start["length"], PREVIEW_CHARACTERS + 1 - len(ids))
        ids += data.ids(start)
    first, segment = row[0]
    text, answer = first.decode(ids), first.answer_of(segment)
    # So many ids may give fewer characters than `shorten` would cut, and end within one.
    if len(ids) < sum(int(each["length"].sum()) for _, each in row):
        text = text.removesuffix("\N{REPLACEMENT CHARACTER}") + "…"
    return shorten(text) if answer is None else f"{shorten(text)} → {shorten(answer)}"
