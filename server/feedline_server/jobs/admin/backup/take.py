"""Taking a backup."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from feedline_server.errors import Conflict, Invalid
from feedline_server.jobs.admin.backup.access import Jobs, noting_failure
from feedline_server.jobs.admin.backup.folder import Backup, add, remove, writing_to
from feedline_server.jobs.admin.backup.record import Record
from feedline_server.jobs.admin.export_restore import read_export
from feedline_server.util.text import quote_names


class BackupReport(BaseModel):
    """What `feedline backup` did."""

    folder: Path
    cursors: dict[str, int]
    """Of the jobs that were saved."""
    errors: dict[str, str]
    warnings: list[str]


def take_backup(jobs: Jobs, folder: Path) -> BackupReport:
    """Save every job, and remove the earlier backups that hold nothing more."""
    with writing_to(folder) as earlier:
        records, errors = _read_jobs(jobs)
        cursors = {name: record.state.cursor for name, record in records.items()}
        last = _readable(earlier[-1]) if earlier else {}
        _check_not_new(records, last, folder)
        for name in errors.keys() & last.keys():
            records[name] = last[name]
            errors[name] += " The backup keeps its last good copy."
        written = add(folder, {name: records[name].export for name in sorted(records)})
        warnings = []
        for backup in earlier:
            with suppress(Invalid):  # What it holds is unknown, so it stays.
                if not (more := _holds_more(backup, records)):
                    remove(backup)
                elif backup == earlier[-1]:
                    warnings.append(
                        f"The earlier backup {backup.folder} stays, since {quote_names(more)} has "
                        "been deleted, rewound or lost since. Delete it if that was meant."
                    )
    return BackupReport(folder=written.folder, cursors=cursors, errors=errors, warnings=warnings)


def _read_jobs(jobs: Jobs) -> tuple[dict[str, Record], dict[str, str]]:
    records, errors = dict[str, Record](), dict[str, str]()
    for name in sorted({*jobs.names(), *jobs.lost()}):
        with noting_failure(errors, name):
            if (record := Record(jobs.export(name))).state.diverged:
                raise Conflict(f"The store has lost changes of it. See `feedline status {name}`.")
            records[name] = record
    if errors:  # One that was deleted meanwhile is no failure.
        remaining = {*jobs.names(), *jobs.lost()}
        errors = {name: error for name, error in errors.items() if name in remaining}
    return records, errors


def _readable(backup: Backup) -> dict[str, Record]:
    records = {}
    with suppress(Invalid):
        for name, file in backup.files().items():
            with suppress(Invalid):
                records[name] = Record(read_export(file))
    return records


def _check_not_new(records: Mapping[str, Record], last: Mapping[str, Record], folder: Path) -> None:
    """A timer may take a backup of a new stack before anyone has restored it."""
    reset = [name for name, record in last.items() if not record.is_unused]
    if reset and all(record.is_unused for record in records.values()):
        raise Conflict(
            f"No job here has been trained on or changed, and the backup in {folder} has work on "
            f"{quote_names(reset)}, so nothing was written. If this stack is new, run "
            "`feedline restore` on that folder. To start over, back up into another."
        )


def _holds_more(backup: Backup, records: Mapping[str, Record]) -> list[str]:
    old = _readable(backup)
    return [
        name
        for name in backup.files()
        if name not in records or (name in old and not records[name].supersedes(old[name]))
    ]
