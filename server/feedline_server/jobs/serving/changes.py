"""Answering the calls of `change()`, which every rank of a run makes at about the same time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from functools import partial

from feedline_server.data import PathResolver
from feedline_server.data.progress import describe_progress
from feedline_server.errors import Invalid, Unavailable
from feedline_server.jobs.changes import trainer
from feedline_server.jobs.changes.background import PreparationLoop
from feedline_server.jobs.serving.sender import Waiting
from feedline_server.jobs.state import validation
from feedline_server.jobs.state.event_logging import transact_and_log
from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.journal import ChangeEvent
from feedline_server.jobs.state.run import HEARTBEAT
from feedline_server.jobs.status.reports import ChangeReport, change_report

_POLL = 0.05
_REPORTS_A_SECOND, _LONGEST_PAUSE = 500, 10.0
"""The ranks of a large run hear of progress less often, or that would fill the event loop."""
_MOST_TOLD = 1 << 16


class TrainerChanges:
    """Makes a trainer's change once, however many ranks ask.

    Equal calls share one task, which runs one transaction and then reads the job until the change
    has landed or failed. The waiting ranks hold no thread and no lock. It runs on the event loop.
    """

    def __init__(
        self,
        get: Callable[[str], Awaitable[Job]],
        resolver: PathResolver,
        preparations: PreparationLoop,
    ) -> None:
        self._get, self._resolver, self._preparations = get, resolver, preparations
        self._tasks: dict[Hashable, asyncio.Task[ChangeReport]] = {}
        self._told: dict[str, int] = {}
        """By reader, the id of the last change whose failure it was sent."""

    async def __call__(
        self, name: str, call: trainer.Call
    ) -> AsyncIterator[Waiting | ChangeReport]:
        """Report on the preparation of a change's data, and then on the change."""
        job = await self._get(name)
        run = trainer.check_caller(job.snapshot, call)
        task = self._task(job, call, self._told.get(call.reader, 0))
        pause = min(max(HEARTBEAT, run.world_size / _REPORTS_A_SECOND), _LONGEST_PAUSE)
        while not (await asyncio.wait([task], timeout=pause))[0]:
            claim = job.snapshot.run_state.claim
            yield Waiting(describe_progress(claim.progress if claim else {}))
        if (report := task.result()).state != "scheduled":
            self._told[call.reader] = report.id
            if len(self._told) > _MOST_TOLD:
                del self._told[next(iter(self._told))]
            raise Invalid(report.error or f"Change {report.id} was cancelled before it landed.")
        yield report

    def _task(self, job: Job, call: trainer.Call, told: int) -> asyncio.Task[ChangeReport]:
        def forget(task: asyncio.Task[ChangeReport]) -> None:
            del self._tasks[key]
            if not task.cancelled():
                task.exception()  # All its callers may have gone.

        key = job, call.generation, call.position, call.number, call.content, told
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._settle(job, call, told))
            self._tasks[key].add_done_callback(forget)
        return self._tasks[key]

    async def _settle(self, job: Job, call: trainer.Call, told: int) -> ChangeReport:
        while (change := await asyncio.to_thread(self._make, job, call, told)).state == "preparing":
            while job.snapshot.journal.changes[change.id].state == "preparing":
                await asyncio.sleep(_POLL)
                if await self._get(job.name) is not job:
                    raise Unavailable(f"The job {job.name!r} has been replaced.")
        return await asyncio.to_thread(change_report, job.snapshot, change)

    def _make(self, job: Job, call: trainer.Call, told: int) -> ChangeEvent:
        if not trainer.find(job.snapshot, call, told):
            validation.check_change(
                job.snapshot.journal, call.spec, self._resolver, call.position.step
            )
        change = transact_and_log(job, partial(trainer.make, call=call, told=told))
        if change.state == "preparing":
            self._preparations.look_at(job)
        return change
