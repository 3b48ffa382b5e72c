"""What backups need of a store's jobs. The command line also gets it through a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from feedline_server.errors import ServerError, StoreUnavailable
from feedline_server.jobs.admin import export_restore
from feedline_server.jobs.admin.export_restore import Export
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.status import reports


class Jobs(Protocol):
    """A store's jobs."""

    def names(self) -> list[str]:
        """Return those that it has."""

    def lost(self) -> dict[str, Path]:
        """Return the mirror of each that it is known to have lost."""

    def mirror_folders(self) -> list[Path]:
        """Return the folders that are known to hold its mirrors."""

    def export(self, name: str) -> Export:
        """Return a job's record."""

    def restore(self, name: str, saved: Export, *, replace: bool) -> dict[str, Any]:
        """Store a record, and return the job's status."""


@dataclass(frozen=True)
class InStore:
    """Needs no server. Who has the store is trusted, so jobs keep the folders of their files."""

    registry: Registry

    def names(self) -> list[str]:
        return self.registry.store.names()

    def lost(self) -> dict[str, Path]:
        names = self.registry.lost() if self.mirror_folders() else ()
        return {name: self.registry.mirror(name).folder for name in names}

    def mirror_folders(self) -> list[Path]:
        # Looking makes the folder, which a backup's user must not come to own.
        return self.registry.find_mirrors() if (self.registry.cache.root / "jobs").is_dir() else []

    def export(self, name: str) -> Export:
        stored = self.registry.store.read(name)
        return export_restore.of_stored(name, stored or self.registry.stored(name))

    def restore(self, name: str, saved: Export, *, replace: bool) -> dict[str, Any]:
        job = export_restore.restore(self.registry, name, saved, replace=replace, trusted=True)
        return reports.job_status(job).model_dump(mode="json")


@contextmanager
def noting_failure(errors: dict[str, str], name: str) -> Iterator[None]:
    """Note one job's error and go on, unless every job would meet it."""
    try:
        yield
    except StoreUnavailable:
        raise
    except ServerError as error:
        errors[name] = str(error)
