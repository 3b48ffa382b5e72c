"""UniMax (arXiv 2304.09151): shares as even as they can be with no source repeated too often.

Going from the smallest source up, each gets an even part of what is left of the job's budget, or
all that it may give if that is less.
"""

from collections.abc import Mapping
from fractions import Fraction

from feedline_server.errors import Invalid
from feedline_server.jobs.state.plan import cuts_streams
from feedline_server.order import EpochSchedule, MixtureSpec, Rescheduling, Shape, Source
from feedline_server.order.timeline import FOREVER
from feedline_server.spec.job import JobSpec


def unimax_weights(job: JobSpec, mixture: MixtureSpec, shape: Shape) -> dict[str, float]:
    """Return the weights with which a job starts. Its sources have their `max_epochs`."""
    caps = {name: _most_tokens(job, source) for name, source in mixture.sources.items()}
    budget, width = _budget(job, shape), job.seq_len or 1
    if sum(caps.values()) < budget:
        raise Invalid(
            f"unimax: the job takes {-(-budget // width):,} rows, and within {job.unimax:g} "
            f"pass(es) and their `max_epochs` the sources give {sum(caps.values()) // width:,}. "
            "Raise `unimax`, add data, or end the job earlier."
        )
    return {name: float(part / (budget or 1)) for name, part in fill(budget, caps).items()}


def fill(budget: int, caps: Mapping[str, int]) -> dict[str, Fraction]:
    """Divide a budget as evenly as some upper bounds allow."""
    left, parts = Fraction(budget), {}
    for done, name in enumerate(sorted(caps, key=caps.__getitem__)):
        parts[name] = min(Fraction(caps[name]), left / (len(caps) - done))
        left -= parts[name]
    return {name: parts[name] for name in caps}


def _most_tokens(job: JobSpec, source: Source) -> int:
    """Count what a source may give, in the unit of `Shape.tokens`."""
    width = job.seq_len or 1
    rows = -(-source.tokens // width) if cuts_streams(job) else source.sizes[0]
    return int(Fraction(str(source.max_epochs)) * rows) * width


def _budget(job: JobSpec, shape: Shape) -> int:
    """Count what the steps up to the job's end hold, in the shapes that its schedule gives."""
    changes = [
        Rescheduling(each.step or 0, each.steps, batch_size=each.batch_size, seq_len=each.seq_len)
        for each in sorted(job.schedule, key=lambda change: change.step or 0)
    ]
    end = EpochSchedule(FOREVER, job.steps, None, changes, shape=shape, tokens=job.tokens).end or 0
    budget = 0
    for change in (change for change in changes if change.step < end):
        budget += (change.step - shape.step) * shape.tokens
        shape = shape.after(change)
    return budget + (end - shape.step) * shape.tokens
