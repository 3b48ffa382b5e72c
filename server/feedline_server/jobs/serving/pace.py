"""From the totals that a reader reports to how it has spent its time of late."""

from collections import deque

from feedline_server.jobs.state.run import Pace, ReaderProgress

_SECONDS, _STEPS = 10.0, 3
_RANKS_PER_SECOND = 50
"""Thousands of ranks report seconds apart, and their windows must mostly overlap."""
_MARKS = 10
_LEAST_PART = 0.4
"""Of a window. Less holds too few of the client's samples."""


class PaceMeter:
    """Measures one reader over a window: the last 10 seconds, or 3 steps if those take longer."""

    def __init__(self, world_size: int) -> None:
        self._seconds = max(_SECONDS, world_size / _RANKS_PER_SECOND)
        self._marks: deque[tuple[float, ReaderProgress]] = deque()
        """A few of its reports, each at a later step. The window begins at the first."""

    def measure(self, progress: ReaderProgress, now: float) -> Pace | None:
        """Take in a report, and return the pace unless it is too early to tell."""
        marks, step = self._marks, progress.handed
        gap = self._seconds / _MARKS
        if not marks or (step > marks[-1][1].handed and now - marks[-1][0] > gap):
            marks.append((now, progress))
        while (
            len(marks) > 1
            and now - marks[1][0] >= self._seconds
            and step - marks[1][1].handed >= _STEPS
        ):
            marks.popleft()
        since, first = marks[0]
        if (seconds := now - since) < _LEAST_PART * self._seconds:
            return None
        return Pace(
            round(1000 * seconds / max(1, step - first.handed)),
            _percent(progress.waited - first.waited, seconds),
            None if progress.busy is None else _percent(progress.busy - (first.busy or 0), seconds),
        )


def _percent(part: float, whole: float) -> int:
    return min(100, max(0, round(100 * part / whole)))
