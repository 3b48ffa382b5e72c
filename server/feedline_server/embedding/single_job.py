"""The server of `feedline.load`: one job, which starts afresh and ends with its loader.

Each rank of a launch runs a server. They are replicas on one store, so a change that reaches any
of them reaches all, and none depends on another process staying alive.
"""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from feedline import ConflictError, InvalidError, StaleError
from feedline_server.api.settings import Settings
from feedline_server.data.files.urls import is_url
from feedline_server.embedding import saved_changes, sources
from feedline_server.embedding.background import PathLike, in_a_thread, read_spec
from feedline_server.embedding.class_names import ClassNames
from feedline_server.embedding.tables import write_table
from feedline_server.embedding.temporary import STORE, temporary_folder
from feedline_server.errors import Conflict, ServerError, Stale
from feedline_server.jobs.state.checkpoints import Position
from feedline_server.spec.job import JobSpec
from feedline_server.spec.source import SourceSpec
from feedline_server.util.text import suggest

# The loader logs a job's warnings too, and without a handler Python would print both.
logging.getLogger("feedline_server.jobs.announcing").addHandler(logging.NullHandler())

_QUIET_SECONDS = 3.0
_SMALL_DATA = 16 << 20
_DATALOADER_KEYS = {
    "collate_fn": "Pass `transform`, a function of a batch and a NumPy generator.",
    "drop_last": "Remove it: every batch is full.",
    "generator": "Pass `seed`.",
    "pin_memory": "Pass `device`, and the batches arrive there.",
    "sampler": "Remove it: each process gets its own rows, and `weights` mixes sources.",
}
_JOB_KEYS = JobSpec.model_fields.keys() - {"sources"}
_SOURCE_KEYS = SourceSpec.model_fields.keys() - {"path", "hub"} - _JOB_KEYS


class SingleJob:
    """A running server with one prepared job.

    `keys` are the job's and its sources'. `other_keys` are the caller's, for advice on a misspelt
    one. The processes that give the same `launch` share the job.
    """

    def __init__(
        self,
        data: Any,
        keys: Mapping[str, Any],
        *,
        weights: Any,
        cache: PathLike | None,
        data_roots: Sequence[PathLike],
        token: str | None,
        launch: str | None,
        other_keys: Sequence[str],
    ) -> None:
        _check_keys(keys, other_keys)
        cache = Path(cache or os.environ.get("FEEDLINE_CACHE") or Settings.cache).expanduser()
        with ExitStack() as stack, _as_client_errors(), _Progress() as self._progress:
            self._folder = stack.enter_context(temporary_folder(cache, launch))
            shared = {key: keys[key] for key in keys if key in _SOURCE_KEYS}
            job = {"name": "default"} | {key: keys[key] for key in keys if key in _JOB_KEYS}
            specs = sources.source_specs(data, shared, weights)
            self._shared = {key: shared[key] for key in shared if key != "weight"}
            self._class_names = ClassNames(job.get("classes"))
            if isinstance(schedule := job.get("schedule"), list | tuple):
                job["schedule"] = [
                    self._with_files(each) if isinstance(each, Mapping) else each
                    for each in schedule
                ]
            if not any(map(job.get, ("steps", "epochs", "tokens", "steps_per_epoch"))):
                sources.end_streams_after_one_pass(specs)
            self.spec, base = read_spec(job | self._with_files({"sources": specs}))
            every = [*self.spec.sources.values()]
            every += [each for change in self.spec.schedule for each in change.new_data.values()]
            # These bring libraries, and their threads, that the training process should not get.
            needs_workers = self.spec.tokenizer or any(source.transform for source in every)
            settings = Settings(
                grpc_port=0,
                http_port=0,
                store=str(self._folder / STORE),
                cache=cache.absolute(),
                data_roots=(base, self._folder, *_folders(every), *map(str, data_roots)),
                allow_import=[s.transform.partition(":")[0] for s in every if s.transform],
                token=token,
                in_process_below=0 if needs_workers else _SMALL_DATA,
                rest_on_demand=True,
            )
            server = in_a_thread(settings, [(self.spec, base)], self._progress.show)
            try:
                self.server = stack.enter_context(server)
            except Conflict as error:
                raise (_ranks_differ(error) if launch else error) from None
            self._job = self.server.operations.registry.get(self.spec.name)
            self._saved = 0, ""
            """A version of the job's journal, and its changes as they are saved."""
            self._stack, self._process = stack.pop_all(), os.getpid()

    def with_files(self, change: Mapping[str, Any]) -> dict[str, Any]:
        """Return a change in which files stand for the data that is in memory."""
        with _as_client_errors(), _Progress() as self._progress:
            return self._with_files(change)

    def saved_changes(self) -> str:
        """Return the job's changes, for a checkpoint. Some trainers ask at every step."""
        journal = self._job.snapshot.journal
        if journal.version != self._saved[0]:
            self._saved = journal.version, saved_changes.save(journal)
        return self._saved[1]

    def restore_changes(self, saved: str, step: int, identity: str, history: str) -> None:
        """Give the job the changes of a checkpoint that is at this position."""
        position = Position(step, identity, history)
        with _as_client_errors():
            self._job.transact(lambda snapshot: saved_changes.restore(snapshot, saved, position))

    def close(self) -> None:
        """Stop the server. A forked child has only a copy of this object, and no server."""
        if os.getpid() == self._process:
            self._stack.close()

    def _with_files(self, change: Mapping[str, Any]) -> dict[str, Any]:
        written = dict(change)
        if isinstance(given := change.get("sources"), Mapping):
            written["sources"] = {name: self._source(name, data) for name, data in given.items()}
        if isinstance(given := change.get("append"), Mapping):
            written["append"] = {
                name: sources.as_paths(name, data, self._write) for name, data in given.items()
            }
        return written

    def _source(self, name: str, data: Any) -> sources.Spec | None:
        if data is None:
            return None
        spec = self._shared | sources.as_spec(data)
        self._class_names.note_label(name, spec.get("label"))
        return sources.with_files(name, spec, self._write)

    def _write(self, name: str, data: Any) -> Path:
        def show(done: int, total: int) -> None:
            self._progress.show({str(name): ("copying", done, total)})

        self._class_names.check(name, data)
        return write_table(data, self._folder, show)


class _Progress(ExitStack):
    """The command line's progress bars, once the work has turned out to be long."""

    def __init__(self) -> None:
        super().__init__()
        self._started = time.monotonic()
        self._bars: Any = None

    def show(self, stages: Mapping[str, tuple[str, int, int]]) -> None:
        if time.monotonic() - self._started < _QUIET_SECONDS:
            return
        if self._bars is None:
            from feedline_server.cli.progress import Bars

            self._bars = self.enter_context(Bars())
        self._bars.show(stages)


def _check_keys(keys: Mapping[str, Any], other_keys: Sequence[str]) -> None:
    known = [*_JOB_KEYS, *_SOURCE_KEYS, *other_keys]
    for key in keys:
        if key in ("path", "hub", "sources"):
            raise InvalidError(f"`{key}` belongs in the data, as in load({{{key!r}: ...}}).")
        if key not in known:
            advice = _DATALOADER_KEYS.get(key) or suggest(key, sorted(known))
            raise InvalidError(f"load() has no key {key!r}. {advice}")


def _folders(specs: Sequence[SourceSpec]) -> set[Path]:
    """Return the folders that the job's own files are in, where more of them may be put."""
    paths = {Path(p).expanduser().absolute() for s in specs for p in s.paths if not is_url(p)}
    return {next(p for p in (path, *path.parents) if os.path.isdir(p)) for path in paths}  # noqa: PTH112


def _ranks_differ(error: Conflict) -> Conflict:
    return Conflict(
        f"The ranks gave load() different data or keys. {str(error).partition('. ')[0]}. Make the "
        "same calls in every process, and give a seed to any shuffle or split before them."
    )


@contextmanager
def _as_client_errors() -> Iterator[None]:
    try:
        yield
    except Conflict as error:
        raise (StaleError if isinstance(error, Stale) else ConflictError)(str(error)) from None
    except ServerError as error:
        raise InvalidError(str(error)) from None
