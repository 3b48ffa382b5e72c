"""From the weights that people write to one for each source.

A source that is expanded becomes parts called `source/part`. Its own name then stands for all of
them, and a weight given to it is divided among them by temperature.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from feedline_server.data import SourceManifest
from feedline_server.errors import Invalid, NotFound
from feedline_server.order import MixtureSpec
from feedline_server.spec.job import ChangeSpec, JobSpec
from feedline_server.util.text import quote_names, suggest


def expand_name(name: str, sources: Collection[str]) -> list[str]:
    """Return the sources that a name stands for."""
    return [name] if name in sources else [s for s in sources if s.startswith(f"{name}/")]


def divide(weight: float, samples: Mapping[str, int], temperature: float) -> dict[str, float]:
    """Divide a weight by samples^(1 / temperature)."""
    if len(samples) == 1:
        return dict.fromkeys(samples, weight)
    largest = max(samples.values())
    powers = {name: (count / largest) ** (1 / temperature) for name, count in samples.items()}
    # The last digits of a power differ between machines.
    powers = {name: float(f"{power:.12g}") for name, power in powers.items()}
    total = math.fsum(powers.values())
    return {name: weight * power / total for name, power in powers.items()}


def parts_of(manifests: Mapping[str, SourceManifest]) -> dict[str, dict[str, int]]:
    """Return, for each source as it was written, the samples of its parts."""
    parts: dict[str, dict[str, int]] = {}
    for name, manifest in manifests.items():
        parts.setdefault(manifest.parent or name, {})[name] = manifest.samples
    return parts


def initial_weights(spec: JobSpec, manifests: Mapping[str, SourceManifest]) -> dict[str, float]:
    """Return the weights with which a job starts."""
    weights: dict[str, float] = {}
    for name, parts in parts_of(manifests).items():
        if (weight := spec.sources[name].weight) is not None:
            weights |= divide(weight, parts, spec.temperature)
    return weights or divide(
        1.0, {n: manifest.samples for n, manifest in manifests.items()}, spec.temperature
    )


@dataclass(frozen=True)
class WeightResolver:
    """Turns the weights that a change states into one for each source, at the change's step.

    A change may name only some sources, or an expanded one as a whole. The result is stored with
    the change, so a replay never works it out again.
    """

    samples: Mapping[str, int]
    weights: Mapping[str, float]
    temperature: float = 1.0
    for_trainer: bool = False

    @classmethod
    def of(
        cls, mixture: MixtureSpec, step: int, temperature: float, for_trainer: bool = False
    ) -> "WeightResolver":
        """Return a resolver for each source's weight at a step, after the changes up to it."""
        samples = {name: sum(source.sizes) for name, source in mixture.sources.items()}
        return cls(samples, mixture.weights_at(step), temperature, for_trainer)

    def with_parts(
        self, new: Mapping[str, Mapping[str, int]]
    ) -> tuple["WeightResolver", dict[str, float]]:
        """Return it with more parts of some expanded sources, and the weights that this sets.

        A new part gets what it would have got from the start. The others give way in proportion.
        """
        samples, weights = dict(self.samples), dict[str, float]()
        for name, parts in new.items():
            old = {part: self.samples[part] for part in expand_name(name, self.samples)}
            shares = divide(1.0, {**old, **parts}, self.temperature)
            total, kept = (math.fsum(each[part] for part in old) for each in (self.weights, shares))
            weights |= {part: self.weights[part] * kept for part in old}
            weights |= {part: total * shares[part] for part in parts}
            samples |= parts
        return replace(self, samples=samples, weights={**self.weights, **weights}), weights

    def check_before_preparing(self, spec: ChangeSpec, *, partial: bool) -> "WeightResolver | None":
        """Check a change before its data is read, and return the names that it leaves.

        Only the data tells which parts an expanded source has, so for one the result is None.
        """
        has_parts = any(name not in self.samples for name in spec.append if self._has(name))
        if has_parts or any(source.expand for source in spec.new_data.values()):
            return None
        _, removed = self.resolve(
            spec, {name: {name: 1} for name in spec.new_data}, partial=partial
        )
        names = dict.fromkeys((self.samples.keys() - removed) | spec.new_data.keys(), 1)
        return WeightResolver(names, names)

    def resolve(
        self, spec: ChangeSpec, new: Mapping[str, Mapping[str, int]], *, partial: bool
    ) -> tuple[dict[str, float], set[str]]:
        """Return the weights that a change sets and the sources that it removes.

        `new` has the samples of the parts of each source that it brings.
        """
        brought = {part: count for parts in new.values() for part, count in parts.items()}
        removed = self._replaced(spec) - brought.keys()
        samples = {n: count for n, count in self.samples.items() if n not in removed} | brought
        if not samples:
            raise Invalid(
                "This would leave the job with no source. Add another in the same change."
            )
        for key, names in (("append", spec.append), ("exclude", spec.exclude)):
            if unknown := [name for name in names if not expand_name(name, samples)]:
                name = unknown[0]
                raise Invalid(f"{key}: there is no source {name!r}. {suggest(name, samples)}")
        weights = self._stated(spec, new, samples)
        if spec.weights is not None and not partial and (bare := samples.keys() - weights.keys()):
            how = "pass `partial=True`" if self.for_trainer else "PATCH the mixture"
            raise Invalid(
                f"weights: none is given for {quote_names(bare)}. Name every source "
                f"(0 pauses one), or {how} to keep the others as they are."
            )
        for name, parts in new.items():
            weights = self._inherited(name, parts, weights) | weights
        return weights, removed

    def _has(self, name: str) -> bool:
        return bool(expand_name(name, self.samples))

    def _replaced(self, spec: ChangeSpec) -> set[str]:
        for name, source in spec.sources.items():
            if source is None and not expand_name(name, self.samples):
                raise NotFound(
                    f"There is no source {name!r} to remove. {suggest(name, self.samples)}"
                )
        return {part for name in spec.sources for part in expand_name(name, self.samples)}

    def _stated(
        self, spec: ChangeSpec, new: Mapping[str, Mapping[str, int]], samples: Mapping[str, int]
    ) -> dict[str, float]:
        weights: dict[str, float] = {}
        for name, source in spec.new_data.items():
            if source.weight is not None:
                weights |= divide(source.weight, new[name], self.temperature)
        for name, whole in (spec.weights or {}).items():
            if not (parts := {part: samples[part] for part in expand_name(name, samples)}):
                raise Invalid(f"weights: there is no source {name!r}. {suggest(name, samples)}")
            for part, weight in divide(whole, parts, self.temperature).items():
                if weights.setdefault(part, weight) != weight:
                    raise Invalid(f"The source {part!r} is given two weights. Keep one of them.")
        return weights

    def _inherited(
        self, name: str, parts: Mapping[str, int], stated: Collection[str]
    ) -> dict[str, float]:
        """A swap keeps its weight: part by part if the parts are the same, else as a whole."""
        before = expand_name(name, self.samples)
        if set(before) == set(parts) or all(part in stated for part in parts):
            return {}
        if not before:
            raise Invalid(f"The new source {name!r} needs a `weight`.")
        return divide(math.fsum(self.weights[part] for part in before), parts, self.temperature)
