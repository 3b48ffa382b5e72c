"""What is allowed but may surprise. Each warning is a sentence that names a cause and a fix."""

from collections.abc import Iterator, Mapping
from itertools import islice

from feedline_server.data import RULES, SourceManifest
from feedline_server.jobs.state.journal import Journal
from feedline_server.jobs.state.run import Run

MOST_WARNINGS = 100


def about_source(name: str, warning: str) -> str:
    """Name the source that a warning about data belongs to."""
    return f"Source {name!r}: {warning}"


def data_warnings(manifests: Mapping[str, SourceManifest]) -> tuple[str, ...]:
    """Return the warnings of some prepared sources. The parts of an expanded one share theirs."""
    found = (
        about_source(manifest.parent or name, warning)
        for name, manifest in manifests.items()
        for warning in manifest.warnings + (manifest.eval.warnings if manifest.eval else ())
    )
    return tuple(dict.fromkeys(found))


def journal_warnings(journal: Journal) -> list[str]:
    """Return the warnings of a job's own sources, its streamed files and its newest changes."""
    prepared = journal.prepared.warnings if journal.prepared else ()
    changes = (warning for change in reversed(journal.log) for warning in change.warnings)
    found = dict.fromkeys([*prepared, *_streamed(journal), *islice(changes, 10 * MOST_WARNINGS)])
    if (more := len(found) - MOST_WARNINGS) > 0:
        rest = f"At least {more:,} more warnings are left out. Each change lists its own."
        return [*islice(found, MOST_WARNINGS), rest]
    return list(found)


def absent_ranks_warning(run: Run) -> str:
    """Return the warning for a run that reads on although some of its ranks have never joined."""
    return (
        f"This run has {run.world_size} ranks, and some have never joined while others read on, so "
        "the rows of those ranks are not trained on. Every rank must iterate over its own Loader. "
        "Do not wrap one in a DataLoader that goes through `accelerator.prepare`: only rank 0 "
        "reads that."
    )


def _streamed(journal: Journal) -> Iterator[str]:
    groups = [journal.prepared.members] if journal.prepared and journal.counts else []
    groups += [change.members | change.appended for change in journal.log] if journal.counts else []
    for name, member in (item for group in groups for item in group.items()):
        if (stream := member.pin.stream) is None:
            continue
        files = journal.counts.get(member.pin.fingerprint, {}).values()
        for warning in sorted({warning for stats in files for warning in stats.warnings}):
            yield about_source(name, warning)
        corrections = sorted({correction for stats in files for correction in stats.corrections})
        if corrections and stream.rules < RULES:
            yield about_source(
                name,
                "an earlier release made this job, and its streamed files now get corrected text "
                f"or labels ({'; '.join(corrections)}). So a replay of earlier steps may differ "
                "from what was trained on. Make a new job if that matters.",
            )
