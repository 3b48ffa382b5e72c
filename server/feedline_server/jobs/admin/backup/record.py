"""Which of two records of one job holds work that the other lacks."""

from feedline_server.jobs.admin.export_restore import Export, comparable, decoded, is_unused


class Record:
    """An export that has been found whole. Making one raises Invalid if it is not."""

    def __init__(self, export: Export) -> None:
        self.export = export
        events, self.state = decoded(export)
        self.is_unused = is_unused(events, self.state)
        self._history = comparable(events)

    def has_changes_of(self, other: "Record") -> bool:
        """Tell whether it began as the other did, and then had all of that one's changes."""
        return self._history[: len(other._history)] == other._history

    def supersedes(self, other: "Record") -> bool:
        """Tell whether it has the other's changes, and has come as far."""
        return self.has_changes_of(other) and self.state.cursor >= other.state.cursor

    def has_fallen_behind(self, other: "Record") -> bool:
        """Tell whether it is an earlier moment of the other, to which its store has gone back."""
        own, later = self.state.stamp, other.state.stamp
        if not (own and later and own.uid == later.uid and other.has_changes_of(self)):
            return False
        return self.state.diverged or (own.serial < later.serial and not self.has_changes_of(other))
