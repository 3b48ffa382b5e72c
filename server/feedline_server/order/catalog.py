"""What the order has to be told: a job's settings, and some facts about its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from feedline_server.order.shuffle import Ints


class Binning(NamedTuple):
    """One epoch's bins under `repack`. The records of these exclusions stay where they are."""

    key: int
    exclusions: tuple[str, ...]


class PieceTable(Protocol):
    """A partition's documents under `repack` in `pack`, with the longest cut into pieces."""

    @property
    def pieces(self) -> NDArray[Any]:
        """In file order, with the field `length`."""

    @property
    def block_tokens(self) -> Ints:
        """The tokens in each `BLOCK` pieces."""


class Catalog(Protocol):
    """Facts about prepared data, which never change. A partition goes by its fingerprint."""

    def pieces(self, source: str, partition: str, /) -> PieceTable: ...

    def emptied(
        self, source: str, partition: str, exclusions: tuple[str, ...], binning: Binning | None, /
    ) -> Ints:
        """Return, in order, the samples or pieces that hold nothing but excluded records."""


@dataclass(frozen=True)
class OrderConfig:
    """The settings of a job that shape its order."""

    rows: tuple[int, ...]
    """The first batch size of each bucket. A job without buckets has one."""
    seed: int = 0
    shuffle: bool = True
    stop_when_exhausted: bool = False
    totals: Mapping[str, int] = field(default_factory=dict)
    """By fingerprint, the sizes of streamed partitions. Until all of its own are known, a source
    cannot run out, which gives the right steps as long as they draw less than has been counted.
    """
    seq_len: int | None = None
    """Under `repack` in `pack`, the first length of the rows that are cut from token streams."""
    rebins: bool = False
    """Whether each epoch has bins of its own, as under `repack` in `binpack`."""
    catalog: Catalog | None = None
    """Only token streams and exclusions need one."""
    source_orders: dict[tuple[str, int], list[Any]] = field(default_factory=dict, compare=False)
    """The latest `SourceOrder`s by source key and bucket, whose tables outlast a phase."""

    @property
    def data(self) -> Catalog:
        """The catalog, which a job that needs one has."""
        assert self.catalog is not None
        return self.catalog
