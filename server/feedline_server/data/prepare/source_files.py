"""A source's files for training and for evaluation, and what is amiss with them as a whole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import SourceManifest
from feedline_server.data.files.resolve import PathResolver
from feedline_server.data.formats import InputFile, stem_of
from feedline_server.errors import DataError
from feedline_server.spec.source import SourceSpec

EVALUATE_ELSEWHERE = "Give `eval_path` or `eval_split` other data, or use `eval_fraction`."


@dataclass(frozen=True)
class SourceFiles:
    """A spec whose lists are pinned, with its files by part name."""

    spec: SourceSpec
    training: dict[str, list[InputFile]]
    evaluation: dict[str, list[InputFile]]

    @classmethod
    def find(cls, spec: SourceSpec, resolver: PathResolver) -> "SourceFiles":
        return cls(resolver.pin_lists(spec), *resolver.both_sides(spec))

    @property
    def files(self) -> list[InputFile]:
        parts = (*self.training.values(), *self.evaluation.values())
        return list(dict.fromkeys(file for files in parts for file in files))

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({name for file in self.files for name in file.classes}))

    @property
    def warnings(self) -> tuple[str, ...]:
        return *(line for file in self.files for line in file.warnings), *self._mixed_formats()

    def _mixed_formats(self) -> tuple[str, ...]:
        """A folder of mixed formats often holds the same data twice, or notes about it."""
        kinds: dict[str, dict[str, InputFile]] = defaultdict(dict)
        stems: dict[tuple[str, Path], InputFile] = {}
        found = {}
        for file in filter(lambda file: file.pattern, self.files):
            kinds[file.pattern].setdefault(file.format, file)
            twin = stems.setdefault((file.pattern, stem_of(Path(file.name))), file)
            if twin is not file:
                found[file.pattern] = [twin, file]
        found |= {pattern: [*each.values()] for pattern, each in kinds.items() if len(each) > 1}
        return tuple(
            f"{pattern} holds files of mixed formats, and all are read as data: "
            f"{', '.join(f'{Path(file.name).name} ({file.format})' for file in files)}. If some "
            "are copies or notes, choose the others with a glob such as *.jsonl."
            for pattern, files in found.items()
        )


def reviewed(
    cache: Cache, found: Mapping[str, SourceFiles], manifests: Mapping[str, SourceManifest]
) -> dict[str, SourceManifest]:
    """Return the manifests with what concerns a spec as a whole, under the first that it makes."""
    warned = dict(manifests)
    for name, source in found.items():
        made = {own: each for own, each in manifests.items() if (each.parent or own) == name}
        own, first = next(iter(made.items()))
        lines = [*first.warnings, *source.warnings, *_idle_lists(source.spec, made.values())]
        if source.evaluation:
            if copy := _copy_among(cache, made.values(), made.values()):
                raise DataError(f"source {name!r}: {copy}. {EVALUATE_ELSEWHERE}")
            if copy := _copy_among(cache, made.values(), manifests.values()):
                lines.append(f"In two sources, {copy}. {EVALUATE_ELSEWHERE}")
        warned[own] = first.model_copy(update={"warnings": tuple(lines), "classes": source.classes})
    return warned


def _idle_lists(spec: SourceSpec, manifests: Iterable[SourceManifest]) -> Iterator[str]:
    """A list in another spelling than the data's leaves out nothing, and looks like success."""
    if not any(each.stream or each.skipped.get("filtered") for each in manifests):
        for name, condition in spec.value_lists.items():
            yield (
                f"No record's {name!r} is in {condition.not_in_file}, so `not_in_file` leaves out "
                "nothing. If it should, write one value a line, as in the data and without quotes."
            )


def _copy_among(
    cache: Cache, evaluated: Iterable[SourceManifest], trained: Iterable[SourceManifest]
) -> str | None:
    """Files of equal content that are read alike share a shard."""
    paths = {file.shard: file.path for manifest in trained for file in manifest.files}
    for file in (file for each in evaluated if each.eval for file in each.eval.files):
        if file.shard in paths and cache.meta("shards", file.shard)["parts"]:
            return same_content(file.path, paths[file.shard])
    return None


def same_content(evaluated: str, trained: str) -> str:
    return f"the evaluation file {evaluated} has the same content as the training file {trained}"
