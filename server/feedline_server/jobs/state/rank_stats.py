"""Each reader's own figures in a large run, which are too many for the run state.

Each replica keeps those of its readers in a note in the store, outside the compare-and-set. Nothing
rests on them but reports, so they may be some seconds old.
"""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.run import HEARTBEAT, Pace, Reader, Run

_ID_LENGTH = 12


class RankStats(NamedTuple):
    """One reader of a run."""

    rank: int
    step: int
    waited: float
    live: bool
    pace: Pace | None = None


def note_interval(run: Run) -> float:
    """Return the seconds between a replica's notes, so that all of them come to about 45 KB/s."""
    return max(HEARTBEAT, run.world_size / 1000)


def write_note(generation: int, connected: Iterable[Reader], gone: Iterable[Reader]) -> str:
    """Return a replica's note."""
    readers = {
        short_id(reader.id): (
            *(reader.rank, reader.progress.finished),
            *(round(reader.progress.waited, 1), live),
            *(reader.pace or ()),
        )
        for live, group in enumerate((gone, connected))
        for reader in group
        if reader.generation == generation
    }
    return json.dumps({"generation": generation, "readers": readers}, separators=(",", ":"))


def rank_stats(job: Job) -> Mapping[str, RankStats]:
    """Return the latest that is known of each reader of a job's run. This blocks."""
    snapshot = job.snapshot
    if (run := snapshot.run_state.run) is None:
        return {}
    now = snapshot.now
    if not run.grouped:
        return {
            name: RankStats(one.rank or 0, one.finished, one.waited, one.is_live(now), one.pace)
            for name, one in run.readers.items()
        }
    served = {name: group.mask for name, group in run.readers.items() if group.is_live(now)}
    notes = job.store.notes(job.name).items()
    return _read_notes(run.generation, tuple((text, served.get(name, 0)) for name, text in notes))


@lru_cache(4)  # Notes change more seldom than a status is asked for.
def _read_notes(generation: int, notes: tuple[tuple[str, int], ...]) -> dict[str, RankStats]:
    """Join the replicas' notes, each given with the ranks that its writer still serves."""
    found: dict[str, RankStats] = {}
    for text, served in notes:
        for name, stats in _read_note(generation, text, served).items():
            known = found.setdefault(name, stats)
            if (stats.live, stats.step) > (known.live, known.step):
                found[name] = stats
    return found


@lru_cache(8)  # And they change one at a time.
def _read_note(generation: int, text: str, served: int) -> dict[str, RankStats]:
    note = json.loads(text)
    readers = note["readers"] if note["generation"] == generation else {}
    return {
        name: RankStats(
            rank, step, waited, bool(live and served >> rank & 1), Pace(*pace) if pace else None
        )
        for name, (rank, step, waited, live, *pace) in readers.items()
    }


def short_id(reader_id: str) -> str:
    """Return what a note keeps of a reader's id."""
    return reader_id[:_ID_LENGTH]
