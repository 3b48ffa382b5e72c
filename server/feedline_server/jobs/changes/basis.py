"""Refusing a change that would overwrite one which its sender has not seen.

A basis says what the sender saw: the job's journal at some version, at some step. Only changes to
the same things conflict, so two operators can work on two sources at once.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from feedline_server.errors import Conflict, Invalid
from feedline_server.jobs.changes.schedule import operator_step
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent
from feedline_server.spec.base import as_written
from feedline_server.spec.job import ChangeSpec
from feedline_server.util.text import quote_names

_SETTINGS = ("batch_size", "seq_len", "steps", "steps_per_epoch")
_BASIS = re.compile(r"(\w+)\.(\d{1,20})\.(\d{1,20})", re.ASCII)


@dataclass(frozen=True)
class Touched:
    """What a change sets: the weights of some sources, the data of some, and some settings."""

    weights: frozenset[str]
    data: frozenset[str]
    settings: frozenset[str]

    @classmethod
    def by(cls, request: Mapping[str, Any], weights: Iterable[str] = ()) -> "Touched":
        """Read a request, and the weights that it has come to set if it has been resolved."""
        sources = request.get("sources", {})
        weighted = (name for name, spec in sources.items() if spec and "weight" in spec)
        return cls(
            frozenset([*weights, *request.get("weights", ()), *weighted]),
            frozenset([*sources, *request.get("append", ())]),
            frozenset(request.keys() & _SETTINGS),
        )

    def also_by(self, other: ChangeEvent) -> str:
        """Say which of these things another change sets too. The text is empty if none."""
        theirs = Touched.by(other.request, other.weights)
        words = [f"`{key}`" for key in sorted(self.settings & theirs.settings)]
        if names := _overlap(self.weights, theirs.weights):
            words.append(f"the weight of {quote_names(names, 3)}")
        if names := _overlap(self.data, theirs.data):
            words.append(f"the data of {quote_names(names, 3)}")
        return " and ".join(words)


def basis_of(uid: str, snapshot: JobSnapshot, step: int) -> str:
    """Return the basis of someone who is shown a job at a step."""
    return f"{uid}.{snapshot.journal.version}.{step}"


def check_basis(basis: str, uid: str, snapshot: JobSnapshot, spec: ChangeSpec) -> None:
    """Refuse a change if what it sets is, at its step, no longer as it was seen."""
    if not (parts := _BASIS.fullmatch(basis)):
        raise Invalid("basis: expected what `GET .../mixture` or `GET .../source` gave, unchanged.")
    journal, version = snapshot.journal, int(parts[2])
    if parts[1] != uid or version > journal.version:
        raise _conflict("The job was made again or restored")
    first, last = sorted((int(parts[3]), operator_step(snapshot, spec)))
    touched = Touched.by(as_written(spec))
    for change in journal.changes.values():
        is_new = journal.stored_at[change.id] > version
        if change.state == "cancelled":
            # What it had set is no longer stored with it.
            if is_new and change.step is not None and change.step <= last:
                raise _conflict(f"Change {change.id} was cancelled")
        elif change.state != "failed" and (is_new or first < (change.step or 0) <= last):
            where = "" if change.step is None else f" at step {change.step}"
            if shared := touched.also_by(change):
                raise _conflict(f"Change {change.id} sets {shared}{where}, and has come")


def later_overrides(snapshot: JobSnapshot, change: ChangeEvent) -> Iterator[str]:
    """Tell of the changes that will set again what one sets."""
    journal, touched = snapshot.journal, Touched.by(change.request, change.weights)
    step = snapshot.run_state.horizon if change.step is None else change.step
    for other in (*(each for each in journal.log if (each.step or 0) > step), *journal.queue):
        if other.id != change.id and (shared := touched.also_by(other)):
            when = "once its data is prepared" if other.step is None else f"at step {other.step}"
            yield f"Change {other.id} sets {shared} too, {when}."


def _conflict(what: str) -> Conflict:
    return Conflict(
        f"{what} since the values that this change starts from were read. Nothing was changed. "
        "Look at the present values, and send it again if it is still wanted."
    )


def _overlap(ours: frozenset[str], theirs: frozenset[str]) -> set[str]:
    """The name of an expanded source stands for all its parts."""
    return {
        name
        for names, others in ((ours, theirs), (theirs, ours))
        for name in names
        if not others.isdisjoint([name, *(name[: m.start()] for m in re.finditer("/", name))])
    }
