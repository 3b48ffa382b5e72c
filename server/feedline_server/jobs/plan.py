"""One version of a prepared job: its order, its calendar and its data, joined."""

from functools import cached_property

from feedline_server.data import Cache, Pin, RowSamples, TokenSamples, open_samples
from feedline_server.jobs.checkpoints import Identity, Position
from feedline_server.jobs.errors import Conflict, Stale
from feedline_server.jobs.journal import Record
from feedline_server.jobs.memo import FolderMemo
from feedline_server.jobs.spec import MAX_DRAWS, MAX_STEP, digest
from feedline_server.order import (
    FOREVER,
    Calendar,
    Epoch,
    Rules,
    Source,
    Stage,
    Timeline,
    derive_key,
)

Samples = RowSamples | TokenSamples


class Plan:
    """Answers what is in any step. It never changes: a longer journal gets a new plan."""

    def __init__(self, record: Record, cache: Cache, earlier: "Plan | None" = None) -> None:
        spec, prepared = record.spec, record.prepared
        if prepared is None:
            raise Conflict(
                f"The job {spec.name!r} failed: {record.error}"
                if record.error
                else f"The job {spec.name!r} is still preparing its data. Wait until it is ready."
            )
        self.record, self.prepared, self.cache = record, prepared, cache
        self.contract, self.rows = prepared.contract, prepared.rows
        self.seed = derive_key("readers", spec.seed)
        self.identity: Identity = earlier.identity if earlier else Identity(spec, prepared)
        self._opened: dict[str, Samples] = earlier._opened if earlier else {}
        timeline = earlier.timeline if earlier else self._first_timeline()
        self.timeline: Timeline = timeline.with_changes([e.change for e in record.log if e.digest])
        self.calendar = Calendar(
            prepared.steps_per_epoch,
            spec.steps,
            spec.epochs,
            [entry.rescheduling for entry in record.log if entry.rescheduling],
        )

    @property
    def last_step(self) -> int:
        """The highest step that can be asked for."""
        return min(MAX_STEP, MAX_DRAWS // max(self.rows))

    def end_by(self, step: int = FOREVER) -> int | None:
        """Return where the job ends, if that is no later than a step."""
        planned = self.calendar.end
        stage = self.timeline.stage_at(step if planned is None else min(step, planned))
        if stage.ended:
            return stage.ledger.step
        return planned if planned is not None and planned <= step else None

    def steady_until(self, step: int) -> int:
        """Return the next step at which anything changes or the job is set to end."""
        stops = self.calendar.next_change(step), self.calendar.end
        return min(self.timeline.steady_until(step), *(stop or FOREVER for stop in stops))

    def stretch_at(self, step: int) -> Stage:
        """Return the stage that holds a step."""
        return self.timeline.stage_at(step)

    def history(self, step: int) -> str:
        """Return a hash of the changes below a step."""
        return self.timeline.history(step)

    def epoch_at(self, step: int) -> Epoch:
        """Return the epoch that holds a step."""
        return self.calendar.epoch_at(step)

    def check(self, position: Position) -> None:
        """Refuse a position that rests on other batches than this plan gives."""
        if not position.identity:
            return
        self.identity.check(position.identity)
        if position.history != self.history(position.step):
            raise Stale(
                f"The job's changes below step {position.step} differ from those that this loader "
                "or checkpoint was trained under, so a replay would not give the same batches. "
                "Resume from an earlier checkpoint, and call change() on all ranks at one step."
            )

    def pin(self, source: Source) -> Pin:
        """Return what is stored about a source."""
        return self._pins[source.key]

    def samples(self, source: Source) -> Samples:
        """Return a source's data."""
        return self.open(source.key, self.pin(source))

    def open(self, key: str, pin: Pin) -> Samples:
        """Return pinned data, opened once for all the job's plans."""
        if key not in self._opened:
            self._opened[key] = open_samples(self.cache, self.contract, pin)
        return self._opened[key]

    @cached_property
    def _pins(self) -> dict[str, Pin]:
        groups = [self.prepared.members, *(e.members for e in self.record.log if e.members)]
        return {m.as_source(name).key: m.pin for group in groups for name, m in group.items()}

    def _first_timeline(self) -> Timeline:
        spec, prepared = self.record.spec, self.prepared
        rules = Rules(prepared.rows, spec.seed, spec.shuffle, spec.on_exhausted == "stop")
        job = digest([self.record.created.order, self.identity.text, prepared.weights])
        memo = FolderMemo(self.cache.root / "ledgers" / job)
        return Timeline(rules, prepared.roster(), memo)
