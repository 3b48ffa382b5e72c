"""What a run has found, printed as it comes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from benchmarks.throughput.race import Entrant, Result, race


@dataclass
class Report:
    """Runs races, and holds figures to their targets."""

    rounds: int
    seconds: float
    races: dict[str, dict[str, Result]] = field(default_factory=dict)

    def race(self, title: str, entrants: Mapping[str, Entrant]) -> dict[str, Result]:
        """Run a race, and print each entrant's median and range."""
        results = self.races[title] = race(entrants, self.rounds, self.seconds)
        self.heading(title)
        for name, result in results.items():
            print(f"  {name:34}{result}", flush=True)
        return results

    def heading(self, title: str) -> None:
        print(f"\n{title}", flush=True)

    def ratio(self, what: str, ours: Result, others: Iterable[Result], least: float) -> None:
        """Set a rate beside the fastest of some others."""
        rates = [other.rate for other in others if not other.missing]
        if rates:
            self.figure(what, ours.rate / max(rates), "x", least=least)
        else:
            print(f"  {what}: not measured")

    def figure(
        self, what: str, value: float, unit: str, *, least: float = 0, most: float | None = None
    ) -> None:
        """Print a figure, and whether it meets its target if it has one."""
        target = f"at least {least:g}" if most is None else f"at most {most:g}"
        met = value >= least and (most is None or value <= most)
        verdict = f" (target {target}: {'met' if met else 'MISSED'})" if least or most else ""
        print(f"  {what}: {value:.2f} {unit}{verdict}", flush=True)
