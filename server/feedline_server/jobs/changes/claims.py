"""Which replica prepares a job's data. Each function runs inside `Job.transact`."""

from collections.abc import Mapping

from feedline_server.errors import Conflict
from feedline_server.jobs.changes import trainer
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import Failed, Journal
from feedline_server.jobs.state.run import READER_TIMEOUT
from feedline_server.jobs.state.run_state import Claim

JOB_ITSELF = 0
"""In place of a change's id, the job's own sources."""
MOST_TAKEOVERS = 3


def due(journal: Journal) -> list[int]:
    """Return the ids of the changes to prepare now.

    Operators' changes take turns. A trainer's waits for none of them, since its GPUs stand idle.
    """
    if journal.prepared is None:
        return [JOB_ITSELF] if journal.error is None else []
    trainers = [change.id for change in journal.queue if change.asked]
    return [change.id for change in journal.queue if not change.asked][:1] + trainers


def renew(
    snapshot: JobSnapshot, replica: str, progress: Mapping[str, tuple[str, int, int]]
) -> list[int]:
    """Take or keep the claim, and return what it is for: nothing, if another replica has it."""
    for change in snapshot.journal.queue:
        try:
            if change.asked:
                trainer.check_awaited(snapshot, change)
        except Conflict as error:
            fail(snapshot, change.id, str(error))
    claim, work = snapshot.run_state.claim, due(snapshot.journal)
    silent = []
    if claim:
        # It was only out of touch. A replica that was killed comes back under another name.
        claim.silent = [other for other in claim.silent if other != replica]
        if claim.replica != replica and abs(snapshot.now - claim.heard) < READER_TIMEOUT:
            return []
        if claim.work == work:
            silent = claim.silent + [claim.replica] * (claim.replica != replica)
    if len(silent) >= MOST_TAKEOVERS:
        reason = (
            f"{len(silent)} servers in a row died while preparing this data, most likely out of "
            "memory. Give them more memory, or prepare the data elsewhere with `feedline prepare` "
            "or --dask, and send it again. Finished files are kept."
        )
        for change_id in work:
            fail(snapshot, change_id, reason)
        work = []
    claim = Claim(
        replica=replica, heard=snapshot.now, progress=dict(progress), work=work, silent=silent
    )
    snapshot.run_state.claim = claim if work else None
    return work


def release(snapshot: JobSnapshot, replica: str) -> None:
    """Give up the claim, so that the next replica need not wait for it to lapse."""
    if snapshot.run_state.claim and snapshot.run_state.claim.replica == replica:
        snapshot.run_state.claim = None


def fail(snapshot: JobSnapshot, change_id: int, reason: str) -> None:
    """Fail a job or a change. A trainer's leaves the log, since its caller gets the error."""
    if change_id == JOB_ITSELF:
        snapshot.append(Failed(event="failed", error=reason))
    else:
        change = snapshot.journal.changes[change_id]
        snapshot.append(change.withdrawn("cancelled" if change.asked else "failed", reason))
