"""The cache entries that a stored job pins: finding, verifying and rebuilding them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from feedline_server.data import (
    Cache,
    ManifestFile,
    PathResolver,
    Preparer,
    Progress,
    SourceManifest,
)
from feedline_server.data.cache.checksums import OnRead
from feedline_server.data.cache.entries import Entry
from feedline_server.data.cache.in_place import confirm
from feedline_server.data.prepare.rebuild import PinnedSource
from feedline_server.data.tokenization.tokenizer import BYTES
from feedline_server.errors import Conflict, DataError, Invalid
from feedline_server.jobs.state.journal import Journal, MixtureSource, decode_events
from feedline_server.spec.job import ChangeSpec
from feedline_server.spec.source import SourceSpec
from feedline_server.store import open_store

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pins:
    """Every source that a job has ever had, and its tokenizer."""

    journal: Journal

    @cached_property
    def sources(self) -> list[PinnedSource]:
        journal = self.journal
        found = _by_spec(journal.prepared.members, journal.spec.sources) if journal.prepared else []
        for change in filter(lambda change: change.members or change.appended, journal.log):
            sources = {"sources": change.request.get("sources", {}) | change.read_with}
            specs = ChangeSpec.model_validate(sources).new_data
            found += _by_spec(change.members | change.appended, specs)
        return found

    @cached_property
    def entries(self) -> list[Entry]:
        key = self.journal.prepared.contract.tokenizer_key if self.journal.prepared else None
        found: list[Entry] = [("tokenizers", key)] if key and key != BYTES else []
        return list(dict.fromkeys(found + [e for source in self.sources for e in source.entries]))

    @cached_property
    def in_place(self) -> list[ManifestFile]:
        return list(dict.fromkeys(file for source in self.sources for file in source.in_place))

    def rebuild(
        self, preparer: Preparer, resolver: PathResolver, progress: Callable[[Progress], None]
    ) -> list[tuple[PinnedSource, DataError]]:
        """Build what is missing or marked as damaged, and return what could not be.

        `resolver` is for sources that came over the network.
        """
        prepared, base, failures = self.journal.prepared, self.journal.created.base, []
        assert prepared is not None
        own = resolver if base is None else replace(resolver, base=Path(base), roots=None)
        for source in self.sources:
            is_own = self.journal.is_from_spec(next(iter(source.manifests.values())))
            try:
                preparer.rebuild_tokenizer(prepared.contract, source.name, own, progress)
                preparer.rebuild(prepared.contract, source, own if is_own else resolver, progress)
            except DataError as error:
                failures.append((source, type(error)(str(error))))
        return failures


def _by_spec(members: dict[str, MixtureSource], specs: dict[str, SourceSpec]) -> list[PinnedSource]:
    made: dict[str, dict[str, SourceManifest]] = {}
    for name, member in members.items():
        made.setdefault(member.pin.parent or name, {})[name] = member.pin
    return [PinnedSource(name, specs[name], manifests) for name, manifests in made.items()]


def stored_journals(location: str) -> Iterator[tuple[str, Journal]]:
    """Yield each job of a store, without changing the store or the cache."""
    if "://" not in location and not Path(location).exists():
        return  # Opening it would make it.
    with closing(open_store(location)) as store:
        for name in store.names():
            stored = store.read(name)
            try:
                if stored:
                    yield name, Journal.of(decode_events(stored.entries))
            except (Conflict, ValueError) as error:
                _log.warning("The job %r is left out, as it cannot be read: %s", name, error)


class Damage(BaseModel):
    """An entry that is damaged, or that a job pins and the cache lacks; or a file read in place."""

    entry: str
    fault: str
    jobs: list[str]


class Verification(BaseModel):
    """What `feedline verify` found."""

    entries: int = 0
    bytes: int = 0
    without_checksums: int = 0
    damaged: list[Damage] = []


def verify(cache: Cache, store: str) -> Verification:
    """Read every entry, and mark those that are damaged, so that servers stop using them."""
    if not cache.root.is_dir():
        raise Invalid(f"There is no cache at {cache.root}. Give --cache as the server has it.")
    report, jobs = Verification(), dict[Entry, list[str]]()
    readers: dict[ManifestFile, list[str]] = {}
    for name, journal in stored_journals(store):
        for entry in (pins := Pins(journal)).entries:
            jobs.setdefault(entry, []).append(name)
        for file in pins.in_place:
            readers.setdefault(file, []).append(name)

    def count(size: int) -> None:
        report.bytes += size

    for entry in sorted({*jobs, *cache.keys()}):
        fault, folder = cache.verify(*entry, count), cache.folder(*entry)
        if fault and (entry in jobs or folder.exists()):  # Or it was evicted meanwhile.
            names = {*jobs.get(entry, ()), *_mirrors_that_pin(cache, entry[1])}
            report.damaged.append(Damage(entry=str(folder), fault=fault, jobs=sorted(names)))
        elif not fault and entry[0] != "streams":
            report.without_checksums += not cache.contents(*entry).has_checksums
        report.entries += 1
    report.damaged += _changed_in_place(cache, readers, count)
    return report


def _changed_in_place(
    cache: Cache, readers: dict[ManifestFile, list[str]], on_read: OnRead
) -> Iterator[Damage]:
    for file, jobs in readers.items():
        try:
            confirm(cache, file, on_read, whole=True)
        except DataError as error:
            yield Damage(entry=file.path, fault=str(error), jobs=jobs)


def _mirrors_that_pin(cache: Cache, key: str) -> Iterator[str]:
    """These also tell of the jobs of other stores."""
    for path in cache.root.glob("jobs/*/*/*.json"):
        with suppress(OSError):
            if key.encode() in path.read_bytes():
                yield path.parent.name
