"""Restoring many jobs, from a backup or from the cache's mirrors. It may be run again."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from feedline_server.errors import Conflict, Invalid
from feedline_server.jobs.admin.backup.access import Jobs, noting_failure
from feedline_server.jobs.admin.backup.folder import backups_in
from feedline_server.jobs.admin.backup.record import Record
from feedline_server.jobs.admin.export_restore import read_export
from feedline_server.util.text import quote_names


class Outcome(BaseModel):
    """What became of a job. One is `kept` if the store has all that was saved of it."""

    action: Literal["restored", "kept"]
    cursor: int
    origin: Path | None = None


class RestoreReport(BaseModel):
    """What `feedline restore` did with a folder of jobs."""

    jobs: dict[str, Outcome] = {}
    errors: dict[str, str] = {}
    warnings: list[str] = []


@dataclass(frozen=True)
class Saved:
    """The export or the mirror of each job, by name."""

    paths: dict[str, Path]
    warnings: list[str] = field(default_factory=list)

    def only(self, names: Sequence[str]) -> "Saved":
        """Return it without the other jobs."""
        if unknown := set(names) - self.paths.keys():
            raise Invalid(
                f"--job: there is no {quote_names(unknown)} here. "
                f"There is: {quote_names(self.paths) or 'no job'}."
            )
        return Saved({name: self.paths[name] for name in names}, self.warnings)


def find_saved(path: Path, jobs: Jobs) -> Saved | None:
    """Return the jobs in a backup or a folder of mirrors; None if the path is for one job."""
    try:
        if not path.is_dir() or (path / "0.json").exists():
            return None
        if backups := backups_in(path):
            older = ", ".join(str(backup.folder) for backup in backups[-2::-1][:3])
            warning = f"This is the newest backup. To restore an earlier one, give it: {older}."
            return Saved(backups[-1].files(), [warning] if older else [])
        return Saved(_mirrors_in(path) or _mirrors_of_store(path, jobs))
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None


def _mirrors_in(folder: Path) -> dict[str, Path]:
    files = (*folder.glob("*/0.json"), *folder.glob("*/state.json"))
    return {file.parent.name: file.parent for file in sorted(files)}


def _mirrors_of_store(path: Path, jobs: Jobs) -> dict[str, Path]:
    """A cache has a folder of mirrors under jobs/ for each store that has used it."""
    root = path / "jobs" if (path / "jobs").is_dir() else path
    found = {folder.name: mirrors for folder in root.iterdir() if (mirrors := _mirrors_in(folder))}
    if not found:
        raise Invalid(
            f"{path} is no job's record, and holds none. Give a folder from `feedline backup`, a "
            "file from `feedline export`, or jobs/ in the cache."
        )
    own = [folder.name for folder in jobs.mirror_folders() if folder.name in found]
    if not own and len(found) > 1:
        choices = "; ".join(f"{root / name} has {quote_names(found[name])}" for name in found)
        raise Invalid(f"{path} holds the mirrors of several stores. Give one folder: {choices}.")
    return {job: mirror for name in own[::-1] or found for job, mirror in found[name].items()}


def restore_all(jobs: Jobs, saved: Saved, *, replace: bool, with_lost: bool) -> RestoreReport:
    """Put jobs into the store. Unless asked to replace, it overwrites no work that they lack.

    A lost job's mirror is newer than any backup, so that comes first. `with_lost` extends this to
    the lost jobs that were not saved, without which no server would start.
    """
    report = RestoreReport(warnings=saved.warnings)
    for name, mirror in jobs.lost().items():
        if (not replace) if name in saved.paths else with_lost:
            with noting_failure(report.errors, name):
                report.jobs[name] = _restore(jobs, name, mirror, replace=False)
    for name, path in saved.paths.items():
        report.errors.pop(name, None)
        with noting_failure(report.errors, name):
            outcome = _restore(jobs, name, path, replace=replace)
            if outcome.action == "restored" or name not in report.jobs:
                report.jobs[name] = outcome
    return report


def _restore(jobs: Jobs, name: str, path: Path, *, replace: bool) -> Outcome:
    saved = Record(read_export(path))
    if not replace and name in jobs.names():
        folders = jobs.mirror_folders()
        for mirror in (folder / name for folder in folders):
            with suppress(Invalid):  # The store may have gone back, which only its mirror shows.
                mirrored = Record(read_export(mirror))
                if mirrored.has_changes_of(saved) and not saved.has_changes_of(mirrored):
                    saved, path = mirrored, mirror
        stored = _stored(jobs, name)
        if not (replace := _gives_way(name, stored, saved, sees_mirrors=bool(folders))):
            return Outcome(action="kept", cursor=stored.state.cursor)
    status = jobs.restore(name, saved.export, replace=replace)
    return Outcome(action="restored", cursor=status["cursor"], origin=path)


def _stored(jobs: Jobs, name: str) -> Record:
    errors: dict[str, str] = {}
    with noting_failure(errors, name):
        return Record(jobs.export(name))
    raise Conflict(f"The store has a job of this name that cannot be read. {_advice(name)}")


def _gives_way(name: str, stored: Record, saved: Record, *, sees_mirrors: bool) -> bool:
    """Tell whether a stored job is to be replaced. Raises Conflict if each has its own work."""
    if stored.has_fallen_behind(saved):
        if not sees_mirrors:
            raise Conflict(
                "The store has lost changes of this job, and its mirror in the cache may be newer "
                f"than this. Restore with --store and --cache, or add `--job {name} --replace`."
            )
        return True
    if stored.is_unused:
        return not (saved.is_unused and stored.has_changes_of(saved))
    if (stored.has_changes_of(saved) or saved.is_unused) and not stored.state.diverged:
        return False
    raise Conflict(
        f"The store's job, at step {stored.state.cursor}, has been trained on or changed, and "
        f"differs from the saved one, at step {saved.state.cursor}. {_advice(name)}"
    )


def _advice(name: str) -> str:
    return (
        f"To overwrite it, add `--job {name} --replace`. "
        f"To have both, add `--job {name} --name OTHER`."
    )
