"""From the shards of one spec to its sources: `expand` makes several, each with its own eval set.

Parts of one spec may share shards, and so may a training set and what is held out of it. The
records that those shards skipped are counted for the first of them alone, so the counts add up.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import ManifestFile, SourceManifest, encode_schema
from feedline_server.data.packing.build_samples import LayoutConfig, layout_counts
from feedline_server.data.packing.segments import PackingConfig
from feedline_server.data.packing.subsets import Subset
from feedline_server.data.prepare.batch_schema import served_schema, unify_named
from feedline_server.data.prepare.cut_warnings import cut_warnings, has_masks
from feedline_server.data.preprocess.build_shard import MAX_GROUPS, check_absent
from feedline_server.errors import DataError
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec

Files = Sequence[ManifestFile]
_KEPT_WHOLE = "messages", "prompt", "labels", "loss_mask", "target", "label", "text_pair"


@dataclass(frozen=True)
class PendingSource:
    """A source whose shards are built, and whose layout is still to be."""

    files: Files
    layout: LayoutConfig
    skipped: Counter[str] = field(default_factory=Counter)
    eval: "PendingSource | None" = None


def packing_config(
    sample_spec: SampleSpec, spec: SourceSpec, *, is_masked: bool = False
) -> PackingConfig:
    """Return how documents become samples. By default, one with an answer is not split.

    `is_masked` says that the records proved to have masks, whether or not the spec names any.
    """
    mode = sample_spec.traits
    limits = tuple(sample_spec.buckets or (sample_spec.width,)) if mode.has_tokens else ()
    has_answer = is_masked or any(getattr(spec, key) for key in _KEPT_WHOLE)
    overlong = sample_spec.overlong or ("truncate" if has_answer else "split")
    repacking = sample_spec.repack, sample_spec.piece_limit
    return PackingConfig(mode, limits, overlong if "overlong" in mode.keys else None, *repacking)


def pending_parts(
    cache: Cache,
    sample_spec: SampleSpec,
    spec: SourceSpec,
    training: Mapping[str, Files],
    evaluation: Mapping[str, Files],
) -> dict[str, PendingSource]:
    """The spec's sources by part name, from its files by part name; "" if it has no parts."""
    fixed = sample_spec.model_copy(update={"repack": False})
    # Of a streamed source, only the evaluation set comes here.
    sources = _sources(cache, fixed if spec.streaming else sample_spec, spec, training)
    if not evaluation:
        # Files that are appended to a source with an evaluation set of its own come without it.
        fraction = None if spec.eval_path or spec.eval_split else sample_spec.eval_fraction
        return {part: _hold_out(pending, fraction) for part, pending in sources.items()}
    held = _sources(cache, fixed, spec, evaluation)
    if strays := [part for part in held if part not in sources]:
        raise DataError(
            f"`eval_path` has the part {strays[0]!r}, and the training data has only "
            f"{', '.join(map(repr, list(sources)[:30]))}. Name them alike, or leave it out."
        )
    return {part: replace(pending, eval=held.get(part)) for part, pending in sources.items()}


def _sources(
    cache: Cache, sample_spec: SampleSpec, spec: SourceSpec, parts: Mapping[str, Files]
) -> dict[str, PendingSource]:
    check_absent([cache.meta("shards", file.shard) for files in parts.values() for file in files])
    sources = {}
    for part, files in parts.items():
        shards = tuple(file.shard for file in files)
        metas = [cache.meta("shards", shard) for shard in shards]
        skipped = _total(meta["skipped"] for meta in metas)
        check_absent(metas)
        if not any(meta["parts"] for meta in metas):
            raise DataError(
                f"it is empty ({files[0].path}: no usable record{_reasons(skipped)}). "
                "Give it data, or remove it."
            )
        groups = sorted(_total(meta.get("groups", {}) for meta in metas))
        if len(groups) > MAX_GROUPS:
            raise DataError(
                f"`expand` would make {len(groups)} sources, and the limit is {MAX_GROUPS}. "
                "Name a column with fewer values, or keep some with `where`."
            )
        packing = packing_config(sample_spec, spec, is_masked=has_masks(cache, shards))
        for group in groups or (None,):
            layout = LayoutConfig(shards, Subset(group), packing, tuple(files))
            sources[part if group is None else group] = PendingSource(files, layout, skipped)
            skipped = Counter()
    return sources


def _hold_out(pending: PendingSource, fraction: float | None) -> PendingSource:
    if fraction is None:
        return pending
    training, held = (
        replace(pending.layout, subset=Subset(pending.layout.subset.group, fraction, held_out))
        for held_out in (False, True)
    )
    held = replace(held, packing=held.packing.without_repack)
    return replace(pending, layout=training, eval=PendingSource(pending.files, held))


def _total(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return total


def _reasons(skipped: Mapping[str, int]) -> str:
    return "".join(f", {count} skipped as {why}" for why, count in skipped.items())


def finish(cache: Cache, pending: PendingSource, parent: str | None) -> SourceManifest:
    """Return a source's manifest once its layouts are built, with sizes by the job's buckets."""
    manifest = manifest_of(cache, pending, parent)
    held = pending.eval and manifest_of(cache, pending.eval, parent)
    by_fraction = pending.layout.subset.eval_fraction is not None
    if not manifest.samples and by_fraction and held and held.samples:
        raise DataError(
            f"its training set is empty: `eval_fraction` holds out all that is usable"
            f"{_reasons(manifest.skipped)}. Lower it, add data, or give the source an `eval_path`."
        )
    if held and not held.samples and by_fraction:
        manifest = manifest.model_copy(
            update={"skipped": dict(_total([manifest.skipped, held.skipped]))}
        )
        held = None
    for subject, found in (("it", manifest), ("its `eval_path`", held)):
        if found and not found.samples:
            raise DataError(
                f"{subject} has no sample left{_reasons(found.skipped)}. Allow rows of more "
                f"than {pending.layout.packing.limits[-1]} tokens, or set another `overlong`."
            )
    return manifest.model_copy(update={"eval": held})


def manifest_of(cache: Cache, pending: PendingSource, parent: str | None = None) -> SourceManifest:
    """Return the manifest of a source's training samples, of which there may be none."""
    key, laid_out = pending.layout.key, pending.layout.needs_layout
    metas = [cache.meta("shards", shard) for shard in pending.layout.shards]
    counts = layout_counts(cache, pending.layout)
    samples = counts.get("samples", sum(sum(meta["parts"]) for meta in metas))
    schema: pa.Schema = unify_named(
        (file.path, served_schema(meta))
        for file, meta in zip(pending.files, metas, strict=True)
        if meta["parts"]
    )
    if not pending.layout.packing.mode.has_tokens and not schema.names:
        raise DataError(f"the records of {pending.files[0].path} have no columns. Correct `path`.")
    warnings = {line for meta in metas for line in meta.get("warnings", ())}
    warnings.update(cut_warnings(cache, pending.layout.shards, pending.layout.packing))
    highest = [meta.get("max_id") for meta in metas if meta["parts"]]
    return SourceManifest(
        fingerprint=key,
        samples=samples,
        sizes=counts.get("buckets", (samples,)),
        tokens=counts.get("tokens", sum(meta["tokens"] for meta in metas)),
        max_id=None if None in highest else max(filter(None, highest), default=0),
        skipped=dict(_total([pending.skipped, counts.get("skipped", {})])),
        warnings=tuple(sorted(warnings)),
        files=tuple(pending.files),
        layout=key if laid_out else None,
        row_schema=encode_schema(schema) if schema.names else None,
        parent=parent,
    )
