"""Two ways to a store's jobs: straight to it, and through a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from feedline import AccessError, Control, FeedlineError, UnavailableError
from feedline.control import Json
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

    def restore(self, name: str, saved: Export, *, replace: bool) -> Json:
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

    def restore(self, name: str, saved: Export, *, replace: bool) -> Json:
        job = export_restore.restore(self.registry, name, saved, replace=replace, trusted=True)
        return reports.job_status(job).model_dump(mode="json")


@dataclass(frozen=True)
class OnServer:
    """Needs only the REST port."""

    control: Control

    def names(self) -> list[str]:
        return [status["name"] for status in self.control.jobs()]

    def lost(self) -> dict[str, Path]:
        return {}

    def mirror_folders(self) -> list[Path]:
        return []

    def export(self, name: str) -> Export:
        return Export.model_validate(self.control.export(name))

    def restore(self, name: str, saved: Export, *, replace: bool) -> Json:
        return self.control.restore(saved.model_dump(), name, replace=replace)


@contextmanager
def noting_failure(errors: dict[str, str], name: str) -> Iterator[None]:
    """Note one job's error and go on, unless every job would meet it."""
    try:
        yield
    except (StoreUnavailable, UnavailableError, AccessError):
        raise
    except (ServerError, FeedlineError) as error:
        errors[name] = str(error)
