"""Building a layout: an index that says where each of a source's samples is in its token files.

The selected documents are cut into segments, which are listed in the order that the mode gives
them. No token is copied, and padding is not stored. In mode `rows` a layout only lists the records.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from feedline_server.data.cache.entries import Cache, Meta, cache_key
from feedline_server.data.cache.manifest import ManifestFile, decode_schema
from feedline_server.data.cache.sample_files import RECORDS
from feedline_server.data.cache.shard_files import MASK, ShardReader
from feedline_server.data.cache.token_files import TokenFiles, shards_version, touch_layout
from feedline_server.data.packing.documents import documents, find_homes
from feedline_server.data.packing.index_files import append, write_pieces, write_rows
from feedline_server.data.packing.segments import PackingConfig, cut
from feedline_server.data.packing.subsets import Selected, Subset, select
from feedline_server.data.progress import OnBytes

_LONGEST_STRETCH = 1 << 30


@dataclass(frozen=True)
class LayoutConfig:
    """Exactly what a source's samples are made from, and how."""

    shards: tuple[str, ...]
    subset: Subset
    packing: PackingConfig
    files: tuple[ManifestFile, ...] = field(default=(), compare=False)
    """Where the ids are of shards that are read in place."""

    @property
    def key(self) -> str:
        # Settings left unset are left out, so that a new setting changes no existing key.
        packing = self.packing
        *lower, width = packing.limits if packing.limits and not packing.max_piece else (None,)
        settings = asdict(self.subset) | {"overlong": packing.overlong, "limits": lower}
        settings |= {"repack": packing.repack, "max_piece": packing.max_piece}
        given = {name: value for name, value in settings.items() if value not in (None, False, [])}
        return cache_key(packing.mode.name, width, self.shards, *([given] if given else []))

    @property
    def needs_layout(self) -> bool:
        return self.packing.mode.has_tokens or self.subset != Subset()


def has_layout(cache: Cache, layout: LayoutConfig) -> bool:
    """Tell whether a layout needs no building."""
    return touch_layout(cache, layout.key, layout.shards)


def layout_counts(cache: Cache, layout: LayoutConfig) -> Meta:
    """Return what a layout has counted, or nothing if the source needs none."""
    counts = cache.meta("layouts", layout.key) if layout.needs_layout else {}
    if layout.packing.max_piece:
        counts["samples"] = -(-counts["tokens"] // layout.packing.limits[0])
    return counts


def build_layout(cache: Cache, layout: LayoutConfig, on_bytes: OnBytes) -> None:
    """Make a source's layout in the cache. Progress is in bytes of its shards."""
    parts = ShardReader(cache, layout.shards)
    tokens = TokenFiles(cache, parts, layout.files)

    def selected() -> Iterator[Selected]:
        done = 0
        for selection in select(parts, tokens, layout.subset):
            yield selection
            on_bytes(done := done + selection.part.nbytes)

    def write(folder: Path) -> Meta:
        if layout.packing.mode.has_tokens:
            meta = _write_index(folder, selected(), layout.packing, parts, tokens)
        else:
            meta = _write_records(folder, selected())
        return meta | {"sizes": {path.name: path.stat().st_size for path in folder.iterdir()}}

    if cache.has("layouts", layout.key) and not has_layout(cache, layout):
        cache.discard("layouts", layout.key)
    cache.build("layouts", layout.key, write)


def _write_records(folder: Path, selected: Iterable[Selected]) -> Meta:
    samples = 0
    for selection in selected:
        append(folder / RECORDS, selection.entries)
        samples += len(selection.entries)
    return {"samples": samples, "tokens": 0}


def _write_index(
    folder: Path,
    selected: Iterable[Selected],
    packing: PackingConfig,
    parts: ShardReader,
    tokens: TokenFiles,
) -> Meta:
    metas = [shard.meta for shard in parts.contents if shard.meta["parts"]]
    schemas = [decode_schema(meta["schema"]) for meta in metas]
    is_masked = any(MASK in schema.names for schema in schemas)
    homes, joined = find_homes(folder, parts, tokens)
    width, skipped = packing.limits[-1], Counter[str]()
    stretch = 1 if is_masked else _rows_per_stretch(packing, metas)
    packing = replace(packing, limits=(*packing.limits[:-1], width * stretch))
    segments = cut(documents(selected, homes), packing, tokens.mask if is_masked else None, skipped)
    if packing.max_piece:
        counts = write_pieces(folder, segments)
    else:
        counts = write_rows(folder, segments, packing)
    if stretch > 1:
        samples = -(-counts["tokens"] // width)
        counts |= {"samples": samples, "buckets": [samples]}
    return counts | {
        "version": 2,
        "shards": shards_version(parts.contents),
        "skipped": +skipped,
        "id_bytes": max(schema[0].type.value_type.bit_width for schema in schemas) // 8,
        "masked": is_masked,
        "stretch": stretch,
        "joined": joined,
    }


def _rows_per_stretch(packing: PackingConfig, shards: list[Meta]) -> int:
    """`pack` indexes stretches of about two documents, so short rows make no large index."""
    if packing.max_piece or not packing.mode.cuts_across_rows:
        return 1
    mean = sum(meta["tokens"] for meta in shards) // sum(sum(meta["parts"]) for meta in shards)
    return max(1, -(-min(2 * mean, _LONGEST_STRETCH) // packing.limits[0]))
