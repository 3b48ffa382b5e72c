"""A folder of backups. Each is a folder of its own, which is there whole or not at all.

FOLDER/000007-20260301T120000Z/backup.json       the format, the time and the jobs' names
FOLDER/000007-20260301T120000Z/jobs/NAME.json    a job's export
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from feedline_server.errors import Invalid
from feedline_server.jobs.admin.export_restore import Export
from feedline_server.spec.job import JobName

BACKUP_FORMAT = 1
_INDEX, _DRAFT, _LOCK = "backup.json", ".feedline-draft", ".feedline-lock"
_NAME = re.compile(r"([0-9]{6,})-[0-9]{8}T[0-9]{6}Z")


class _Version(BaseModel):
    format: int


class _Index(_Version):
    time: datetime
    jobs: list[JobName]


@dataclass(frozen=True)
class Backup:
    """The jobs as they were at one time."""

    folder: Path

    def files(self) -> dict[str, Path]:
        """Return each job's export by its name."""
        path = self.folder / _INDEX
        try:
            text = path.read_bytes()
            if (found := _Version.model_validate_json(text).format) != BACKUP_FORMAT:
                raise Invalid(f"The backup {self.folder} has format {found}. Upgrade Feedline.")
            return {name: self.file(name) for name in _Index.model_validate_json(text).jobs}
        except OSError as error:
            raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
        except ValueError:
            raise Invalid(
                f"{path} is damaged. Restore another copy, or each file in {self.folder / 'jobs'}."
            ) from None

    def file(self, job: str) -> Path:
        """Return where a job's export is."""
        return self.folder / "jobs" / f"{job}.json"


def backups_in(folder: Path) -> list[Backup]:
    """Return the backups in a folder, or the one that it is. The newest is last."""
    if (folder / "jobs").is_dir() and (folder / _INDEX).exists():
        return [Backup(folder)]
    found = [path for path in folder.iterdir() if _NAME.fullmatch(path.name)]
    return [Backup(path) for path in sorted(found, key=_number)]


@contextmanager
def writing_to(folder: Path) -> Iterator[list[Backup]]:
    """Wait for any other backup into a folder, and give those that it has."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (backups := backups_in(folder)) and backups[0].folder == folder:
            raise Invalid(f"{folder} is one backup. Give the folder that holds it.")
        with FileLock(folder / _LOCK):
            yield backups_in(folder)
    except OSError as error:
        raise Invalid(
            f"Cannot write a backup to {folder} as user {os.getuid()}: {error.strerror}. "
            "Earlier backups there are as they were."
        ) from None


def add(folder: Path, exports: Mapping[str, Export]) -> Backup:
    """Write a backup that outlasts a power cut, within `writing_to`."""
    now, draft = datetime.now(timezone.utc), Backup(folder / _DRAFT)
    # Numbered, since a clock may go back.
    number = max((_number(each.folder) for each in backups_in(folder)), default=0) + 1
    shutil.rmtree(draft.folder, ignore_errors=True)
    try:
        (draft.folder / "jobs").mkdir(parents=True)
        for name, export in exports.items():
            _write(draft.file(name), export)
        _write(draft.folder / _INDEX, _Index(format=BACKUP_FORMAT, time=now, jobs=[*exports]))
        _sync(draft.folder / "jobs", draft.folder)
        written = draft.folder.rename(folder / f"{number:06}-{now:%Y%m%dT%H%M%SZ}")
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)
    _sync(folder)
    return Backup(written)


def remove(backup: Backup) -> None:
    """Delete a backup, within `writing_to`. No part of it stays under its name."""
    shutil.rmtree(backup.folder.rename(backup.folder.with_name(_DRAFT)))


def _number(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _write(path: Path, content: BaseModel) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(f"{json.dumps(content.model_dump(mode='json'))}\n")
    _sync(path)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
