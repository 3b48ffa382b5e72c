"""Trying a change out on a copy of its job, to learn its errors and warnings beforehand."""

import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import islice

from feedline_server.data import Preparer, Progress
from feedline_server.errors import DataError
from feedline_server.jobs.changes import new_data, schedule
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.basis import later_overrides
from feedline_server.jobs.changes.new_data import NewData
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.status import reports
from feedline_server.jobs.status.reports import ChangeReport
from feedline_server.spec.job import ChangeSpec

_WAIT_SECONDS = 2.0
_ABANDON_SECONDS = 30.0
_MOST_AT_ONCE = 4
_MOST_OVERRIDES = 5


@dataclass
class _Preparation:
    data: Future[NewData] = field(default_factory=Future)
    asked: float = field(default_factory=time.monotonic)

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self.asked > _ABANDON_SECONDS

    def note(self, _: Progress) -> None:
        if self.is_abandoned:
            raise DataError("Nobody waits for the dry run any more.")


class DryRuns:
    """Answers what a change would do, and stores nothing.

    Most warnings are about new data, so that is prepared into the cache, where the real change will
    find it. This can take hours, so it goes on between requests, for as long as they are repeated.
    """

    def __init__(self, registry: Registry, preparer: Preparer) -> None:
        self._registry, self._preparer = registry, preparer
        self._lock = threading.Lock()
        self._preparations: dict[tuple[str, str], _Preparation] = {}

    def report(self, job: Job, spec: ChangeSpec, *, partial: bool) -> ChangeReport:
        """Return the change as it would be logged now, or raise what would refuse or fail it."""
        snapshot = job.snapshot
        trial = snapshot.trial()
        if not (spec.needs_data or spec.drop_later):  # Then it has no other data to learn of.
            trial.latest_plan = snapshot.latest_plan
        change = schedule.submit(trial, spec, partial=partial)
        warnings = change.warnings
        if change.state == "preparing" and schedule.awaits_queue(snapshot, spec):
            warnings += ("It names a source that is still being prepared, so it was not tried.",)
        elif change.state == "preparing":
            at = JobAtStep.of(snapshot, schedule.operator_step(snapshot, spec))
            data = self._data((job.uid, change.content), snapshot, at, spec)
            if data and data.fits(at):
                change = change.revised(warnings=new_data.check_vocabulary(at, data))
                change = schedule.schedule_at_horizon(trial, change, spec, data)
                warnings = change.warnings
        overrides = islice(later_overrides(trial, change), _MOST_OVERRIDES)
        report = reports.change_report(trial, change)
        return report.model_copy(update={"dry_run": True, "warnings": [*warnings, *overrides]})

    def _data(
        self, key: tuple[str, str], snapshot: JobSnapshot, at: JobAtStep, spec: ChangeSpec
    ) -> NewData | None:
        """Return a change's data if it is ready soon. With many under way, it waits its turn."""

        def prepare(own: _Preparation) -> None:
            resolvers = self._registry.resolver, self._registry.resolver_for(snapshot)
            try:
                own.data.set_result(
                    new_data.prepare(at, spec, self._preparer, *resolvers, own.note)
                )
            except Exception as error:
                own.data.set_exception(error)

        with self._lock:
            kept = {k: each for k, each in self._preparations.items() if not each.is_abandoned}
            self._preparations = kept
            if key not in kept:
                if sum(not each.data.done() for each in kept.values()) >= _MOST_AT_ONCE:
                    return None
                threading.Thread(target=prepare, args=(new := _Preparation(),), daemon=True).start()
                kept[key] = new
            preparation = kept[key]
            preparation.asked = time.monotonic()
        if not wait([preparation.data], _WAIT_SECONDS).done:
            return None
        with self._lock:  # The files may differ by the next request.
            self._preparations.pop(key, None)
        return preparation.data.result()
