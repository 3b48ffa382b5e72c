"""A job's prepared data by name, and which of its records are excluded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from feedline_server.data import Cache, Dataset, SourceManifest, TokenDataset, open_dataset
from feedline_server.data.datasets.segments import Binning as Samples
from feedline_server.jobs.state.journal import ChangeEvent, MixtureSource, Prepared
from feedline_server.order import Binning
from feedline_server.order.arrays import NONE, distinct
from feedline_server.order.shuffle import Ints
from feedline_server.spec.samples import SampleSpec

_KEPT_ANSWERS = 8
_T = TypeVar("_T")


def cuts_streams(spec: SampleSpec) -> bool:
    """Tell whether a job's rows are cut from token streams."""
    return spec.piece_limit is not None


def _by_partition(find: Callable[..., _T]) -> Callable[..., _T]:
    """Keep the latest answers for each source and partition, however many of those there are."""
    kept: dict[tuple[str, str], Callable[..., _T]] = defaultdict(
        lambda: lru_cache(_KEPT_ANSWERS)(find)
    )
    return lambda source, partition, *more: kept[source, partition](source, partition, *more)


class DataCatalog:
    """Opens each dataset once for all of a job's plans, and is the order's `Catalog`.

    What a fingerprint or a digest stands for never changes, so it only ever learns more. An
    exclusion names rows of a file's content, and is looked up in whichever data has that file.
    Threads may share it.
    """

    def __init__(self, cache: Cache, prepared: Prepared) -> None:
        self._cache, self._batch_schema = cache, prepared.contract
        self._manifests: dict[tuple[str, str], SourceManifest] = {}
        self._opened: dict[tuple[str, str], Dataset] = {}
        self._exclusions: dict[str, ChangeEvent] = {}
        self._first = _by_fingerprint(prepared.members)
        self._rows = lru_cache(_KEPT_ANSWERS)(self._merge_rows)
        self._excluded = _by_partition(self._find_excluded)
        self._emptied = _by_partition(self._find_emptied)
        self._rebinned = _by_partition(self._rebin)

    def add(self, log: Iterable[ChangeEvent]) -> None:
        """Learn of the data and the exclusions in a change log.

        The same data may lie in several places. It is read from the last that this log names, so
        a swap that has been cancelled or has failed leaves no path behind.
        """
        manifests = self._first.copy()
        for change in log:
            if change.members or change.appended:
                manifests |= _by_fingerprint(change.members) | _by_fingerprint(change.appended)
            if change.excluded and change.digest:
                self._exclusions[change.digest] = change
        self._manifests |= manifests

    @property
    def names(self) -> set[str]:
        """The names of all the sources that the job has had."""
        return {name for name, _ in self._manifests.copy()}

    def manifests_of(self, name: str) -> dict[tuple[str, str], SourceManifest]:
        """Return all data that a name has stood for, by source and partition."""
        known = self._manifests.copy()
        return {key: each for key, each in known.items() if name in (key[0], each.parent)}

    def manifest(self, source: str, partition: str) -> SourceManifest:
        """Return what is stored about one of a source's partitions."""
        return self._manifests[source, partition]

    def dataset(self, source: str, partition: str) -> Dataset:
        """Return the data of one of a source's partitions."""
        return self.open(source, self.manifest(source, partition))

    def open(self, source: str, manifest: SourceManifest) -> Dataset:
        """Return a manifest's dataset."""
        key = source, manifest.fingerprint
        if key not in self._opened or self._opened[key].is_outdated:
            self._opened[key] = open_dataset(self._cache, self._batch_schema, manifest)
        return self._opened[key]

    def pieces(self, source: str, partition: str) -> TokenDataset:
        return cast(TokenDataset, self.dataset(source, partition))

    def records_at(self, source: str, partition: str, rows: Mapping[str, Ints]) -> Ints:
        """Return, in order, a partition's records at some rows, given by a file's hash or shard."""
        found = [
            self.dataset(source, partition).records_at(number, rows[content])
            for number, file in enumerate(self.manifest(source, partition).files if rows else ())
            for content in (file.hash, file.shard)
            if content and content in rows
        ]
        return distinct(np.concatenate(found)) if found else NONE

    def excluded(self, source: str, partition: str, exclusions: tuple[str, ...]) -> Ints:
        """Return, in order, the records that some exclusions take from a partition."""
        return self._excluded(source, partition, exclusions) if exclusions else NONE

    def arranged(self, source: str, partition: str, binning: Binning | None) -> Any:
        """Return a partition's dataset or, given an epoch's own bins, its samples in those."""
        data = self.dataset(source, partition)
        if binning is None:
            return data
        staying = self.excluded(source, partition, binning.exclusions)
        return self._rebinned(source, partition, data, binning.key, staying.tobytes())

    def emptied(
        self,
        source: str,
        partition: str,
        exclusions: tuple[str, ...],
        binning: Binning | None = None,
    ) -> Ints:
        return self._emptied(source, partition, exclusions, binning)

    def _find_emptied(
        self, source: str, partition: str, exclusions: tuple[str, ...], binning: Binning | None
    ) -> Ints:
        if not len(records := self.excluded(source, partition, exclusions)):
            return NONE
        data, shaping = self.arranged(source, partition, binning), self._batch_schema.shaping
        samples, counts = np.unique(data.samples_of(records)[1], return_counts=True)
        is_shared = shaping.traits.shares_rows and not cuts_streams(shaping)
        emptied: Ints = samples[data.rows(samples).counts == counts] if is_shared else samples
        return emptied

    def _find_excluded(self, source: str, partition: str, exclusions: tuple[str, ...]) -> Ints:
        family = self.manifest(source, partition).parent or source
        return self.records_at(source, partition, self._rows(family, exclusions))

    def _rebin(self, _: str, __: str, data: TokenDataset, key: int, staying: bytes) -> Samples:
        return data.rebinned(key, np.frombuffer(staying, np.int64))

    def _merge_rows(self, family: str, exclusions: tuple[str, ...]) -> dict[str, Ints]:
        """Return the excluded rows by a file's hash, and by its shard for want of one."""
        rows: dict[str, list[int]] = defaultdict(list)
        for digest in exclusions:
            for file in self._exclusions[digest].excluded[family]:
                for content in filter(None, (file.hash, file.shard)):
                    rows[content] += file.rows
        return {content: distinct(np.array(each)) for content, each in rows.items()}


def _by_fingerprint(members: Mapping[str, MixtureSource]) -> dict[tuple[str, str], SourceManifest]:
    return {(name, member.pin.fingerprint): member.pin for name, member in members.items()}
