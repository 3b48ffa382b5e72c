"""Showing how far preparation has come: bars on a terminal, a line now and then in a log."""

import time
from collections.abc import Mapping

from rich import progress

from feedline_server.cli.terminal import err, plain

_MOST_BARS = 12
_LOG_EVERY = 5.0


class Bars:
    """A bar for each source that is being worked on."""

    def __init__(self) -> None:
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            console=err,
            transient=True,
            disable=not err.is_terminal,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._logged = -_LOG_EVERY

    def __enter__(self) -> "Bars":
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks and err.is_terminal:
            self._bars.stop()

    def show(self, sources: Mapping[str, tuple[str, int, int]]) -> None:
        """Show each source's stage, with its bytes done and in all."""
        unfinished_first = sorted(sources, key=lambda name: sources[name][1] == sources[name][2])
        shown = {name: sources[name] for name in unfinished_first[:_MOST_BARS]}
        if err.is_terminal:
            self._draw(shown)
        elif shown and time.monotonic() - self._logged > _LOG_EVERY:
            self._logged = time.monotonic()
            for name, (stage, done, total) in shown.items():
                err.print(plain(f"{name}: {stage}" + (f" {done / total:.0%}" if total else "")))

    def _draw(self, shown: Mapping[str, tuple[str, int, int]]) -> None:
        for name in self._tasks.keys() - shown.keys():
            self._bars.remove_task(self._tasks.pop(name))
        for name, (stage, done, total) in shown.items():
            if name not in self._tasks:
                self._bars.start()
                self._tasks[name] = self._bars.add_task("")
            label = plain(f"{name}: {stage}")
            self._bars.update(self._tasks[name], description=label, completed=done, total=total)
        if not shown:
            self._bars.stop()
