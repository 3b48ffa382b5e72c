"""From a block's draws to the segments of its rows, whichever way the job packs them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np

from feedline_server.data import SEGMENT, Rows, TokenDataset
from feedline_server.data.datasets.segments import Segments
from feedline_server.jobs.state.plan import Plan
from feedline_server.order import Phase, Source, derive_key
from feedline_server.order.arrays import NONE, Recent, groups, is_among
from feedline_server.order.draws.token_stream import Cuts, TokenStream
from feedline_server.order.shuffle import Ints

Lot = tuple[Rows, Ints]
"""Some rows, and their places among those that were asked for."""

_repacked_files: "WeakKeyDictionary[TokenDataset, Recent[Any]]" = WeakKeyDictionary()
"""Each streamed file's token streams or bins, by epoch, for as long as it is open."""


class SegmentFinder:
    """Finds the segments of one block's rows, and numbers all their token files as one."""

    def __init__(self) -> None:
        self._firsts, self._datasets = [0], list[TokenDataset]()

    def file(self, number: int) -> tuple[TokenDataset, int]:
        """Return the dataset of a segment's `file`, and its own number for that."""
        place = bisect_right(self._firsts, number) - 1
        return self._datasets[place], number - self._firsts[place]

    def laid_out(self, data: TokenDataset, rows: Rows, excluded: Ints = NONE) -> Rows:
        """Return some of a dataset's rows, in which the records that are left close up."""
        segments, counts = rows
        if (gone := is_among(segments["record"], excluded)).any():
            segments, counts = (
                segments[~gone],
                counts - np.add.reduceat(gone, rows.bounds[:-1], dtype=int),
            )
        return Rows(self._numbered(data, segments), counts)

    def of_source(
        self,
        plan: Plan,
        phase: Phase,
        source: Source,
        samples: Ints,
        epochs: Ints,
        partitions: Ints,
    ) -> Iterator[Lot]:
        """Yield the rows of some of a prepared source's draws."""
        config, fingerprints = phase.config, [each.fingerprint for each in source.partitions]

        def dataset(partition: int) -> TokenDataset:
            return plan.catalog.pieces(source.name, fingerprints[partition])

        if config.seq_len:
            for places, cuts in phase.order_of(source).cuts(samples):
                yield self._cut(cuts, dataset), places
            return
        excluded = plan.excluded(source, phase)
        for epoch, places in groups(epochs) if config.rebins else [(0, np.arange(len(samples)))]:
            binning = phase.order_of(source).epoch(epoch).binning if config.rebins else None
            for number, own in groups(partitions[places]):
                bins = plan.catalog.arranged(source.name, fingerprints[number], binning)
                rows = bins.rows(samples[places[own]])
                yield self.laid_out(dataset(number), rows, excluded[number]), places[own]

    def of_streamed_file(
        self, phase: Phase, data: TokenDataset, samples: Ints, epochs: Ints
    ) -> Iterator[Lot]:
        """Yield the rows of one streamed file under `repack`, which stays within each file."""
        config, width = phase.config, phase.config.seq_len

        def repacked(epoch: int) -> Any:
            key, weak = (
                derive_key("file", config.seed, data.manifest.fingerprint, epoch),
                proxy(data),
            )
            if width:
                return TokenStream([weak], [NONE], key if config.shuffle else None)
            return type(data).rebinned(weak, key, NONE)

        places = dict(groups(epochs))
        made = _repacked_files.setdefault(data, Recent()).each(places, repacked)
        for each, own in zip(made, places.values(), strict=True):
            if width:
                rising = own[np.argsort(samples[own])]
                yield self._cut(each.cut(samples[rising] * width, width), lambda _: data), rising
            else:
                yield self.laid_out(data, each.rows(samples[own])), own

    def _cut(self, cuts: Cuts, dataset: Callable[[int], TokenDataset]) -> Rows:
        segments = np.empty(len(cuts.piece), SEGMENT)
        for partition, own in groups(cuts.partition):
            data = dataset(partition)
            cut = data.cut(cuts.piece[own], cuts.offset[own], cuts.length[own])
            if len(own) == len(segments):
                return Rows(self._numbered(data, cut), cuts.counts)
            segments[own] = self._numbered(data, cut)
        return Rows(segments, cuts.counts)

    def _numbered(self, data: TokenDataset, segments: Segments) -> Segments:
        segments["file"] += self._firsts[-1]
        self._firsts.append(int(segments["file"].max()) + 1)
        self._datasets.append(data)
        return segments
