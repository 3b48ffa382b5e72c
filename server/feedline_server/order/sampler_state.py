"""All that the past contributes to the batches from one step on."""

from dataclasses import dataclass, field

from feedline_server.order.mixture_spec import MixtureSpec


@dataclass(frozen=True)
class SourcePosition:
    """Where a source stood in one bucket when its data or the length of its rows last changed.

    An epoch is read in groups. The first holds the partitions that were there when it began, and
    each that came since is a group of its own. Offsets count samples, or tokens under `repack` in
    `pack`, and leave out what is excluded.
    """

    width: int = 1
    """How far a row moves an offset."""
    draw: int = 0
    """The draws that the source had given."""
    epoch: int = 0
    merged: int = 1
    """The partitions in the first group."""
    offsets: tuple[int, ...] = (0,)
    """How much of each group had been read."""
    exclusions: int = 0
    """How many of its family's exclusions were in force."""
    first_exclusions: int = 0
    """And how many when the epoch began."""

    @property
    def partitions(self) -> int:
        """How many partitions the source had."""
        return self.merged + len(self.offsets) - 1


@dataclass(frozen=True)
class SamplerState:
    """What each source has given and is owed before `step`, as plain data.

    It carries the order from one phase into the next. The lists have an item for each bucket.
    Snapshots of it are stored in the cache, so its fields keep their names.
    """

    step: int
    roster: MixtureSpec
    drawn: dict[str, list[int]] = field(default_factory=dict)
    """By source key, also for sources that have left."""
    debts: dict[str, list[int]] = field(default_factory=dict)
    """By source name: its share so far, less what it gave."""
    bucket_debts: list[int] = field(default_factory=list)
    discarded: dict[str, int] = field(default_factory=dict)
    """By source key: the draws that `skip_steps` passed over."""
    bucket_steps: list[int] = field(default_factory=list)
    """The steps that each bucket has had."""
    batch_size: int | None = None
    seq_len: int | None = None
    """These two, once a change has set them."""
    exclusions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By family, the digests of the changes that have excluded some of its records."""
    positions: dict[str, list[SourcePosition]] = field(default_factory=dict)
    """By source key. A source that has been left as it came has none."""
