"""A store's jobs, through a server's REST port."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from feedline import AccessError, Control, FeedlineError, UnavailableError
from feedline.control import Json
from feedline_server.errors import RequestError
from feedline_server.jobs.admin.export_restore import Export


@dataclass(frozen=True)
class OnServer:
    """See `Jobs`. A server tells nothing of its mirrors."""

    control: Control

    def names(self) -> list[str]:
        return [status["name"] for status in self.control.jobs()]

    def lost(self) -> dict[str, Path]:
        return {}

    def mirror_folders(self) -> list[Path]:
        return []

    def export(self, name: str) -> Export:
        with _about_one_job():
            return Export.model_validate(self.control.export(name))

    def restore(self, name: str, saved: Export, *, replace: bool) -> Json:
        with _about_one_job():
            return self.control.restore(saved.model_dump(), name, replace=replace)


@contextmanager
def _about_one_job() -> Iterator[None]:
    """Raise a refusal as the server did, so that the other jobs go on."""
    try:
        yield
    except (UnavailableError, AccessError):
        raise
    except FeedlineError as error:
        raise RequestError(str(error)) from None
