"""What a change finds at its step."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.weights import WeightResolver, expand_name
from feedline_server.order import MixtureSpec, Phase, Source
from feedline_server.spec.job import JobSpec


@dataclass(frozen=True)
class JobAtStep:
    """A job at one step, after the changes up to it.

    The plan is made only when asked for. A job file's schedule is resolved entry by entry, and most
    entries need nothing but the mixture.
    """

    job: JobSpec
    step: int
    mixture: MixtureSpec
    make_plan: Callable[[], Plan]

    @classmethod
    def of(cls, snapshot: JobSnapshot, step: int) -> "JobAtStep":
        """Return a stored job at a step."""
        plan = snapshot.plan
        return cls(plan.journal.spec, step, plan.timeline.phase_at(step).state.roster, lambda: plan)

    @cached_property
    def plan(self) -> Plan:
        """The job's plan, without the change."""
        return self.make_plan()

    @property
    def earlier(self) -> list[ChangeEvent]:
        """The changes that lie before it in the log."""
        log = self.plan.journal.log
        return log[: bisect_right(log, self.step, key=lambda change: change.step or 0)]

    def weight_resolver(self, *, for_trainer: bool = False) -> WeightResolver:
        """Return what works out the weights of a change."""
        return WeightResolver.of(self.mixture, self.step, self.job.temperature, for_trainer)

    def sources(self, name: str) -> list[Source]:
        """Return the sources that a name stands for."""
        return [self.mixture.sources[part] for part in expand_name(name, self.mixture.sources)]

    def phase_after(self, change: ChangeEvent) -> Phase:
        """Return the phase that a resolved change would begin."""
        journal = self.plan.journal.extended([change])
        return Plan(journal, self.plan.cache, self.plan).timeline.phase_at(self.step)
