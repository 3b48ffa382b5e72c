"""The modes of a job: what its batches hold, how documents are cut, and how rows are collated.

Code elsewhere asks a `Mode` for its traits, and never compares its name.
"""

from dataclasses import dataclass
from typing import Literal

ModeName = Literal["rows", "pad", "pack", "binpack", "bucket"]
Arrangement = Literal["end_to_end", "bins", "one_per_row"]


@dataclass(frozen=True)
class Mode:
    """All that tells one mode from another."""

    name: ModeName
    fields: tuple[str, ...] = ()
    """The keys of a batch that are made from token ids."""
    keys: tuple[str, ...] = ()
    """The job keys that it takes, of those that not every mode does."""
    arrangement: Arrangement | None = None
    """How documents fill rows. None if records are served as they are, with no token ids."""

    @property
    def has_tokens(self) -> bool:
        """Whether a sample is a row of token ids."""
        return self.arrangement is not None

    @property
    def cuts_across_rows(self) -> bool:
        """Whether a document is cut wherever a row is full, and not only if it is too long."""
        return self.arrangement == "end_to_end"

    @property
    def shares_rows(self) -> bool:
        """Whether a row may hold several documents."""
        return self.arrangement in ("end_to_end", "bins")

    @property
    def is_ragged(self) -> bool:
        """Whether a step is padded to its longest row, rather than to `seq_len`."""
        return self.arrangement == "one_per_row"

    @property
    def has_buckets(self) -> bool:
        """Whether each step draws from one range of lengths, with a batch size of its own."""
        return "buckets" in self.keys


_PACKED = "input_ids", "labels", "position_ids"
_PADDED = "input_ids", "labels", "attention_mask"
_TOKEN_KEYS = "seq_len", "tokenizer", "chat_template", "template_args", "eos_id", "pad_id"
_PADDED_KEYS = *_TOKEN_KEYS, "overlong", "target_len", "classes"

MODES: dict[ModeName, Mode] = {
    mode.name: mode
    for mode in (
        Mode("rows"),
        Mode("pack", _PACKED, (*_TOKEN_KEYS, "repack", "max_piece"), "end_to_end"),
        Mode("pad", _PADDED, _PADDED_KEYS, "one_per_row"),
        Mode("binpack", _PACKED, (*_TOKEN_KEYS, "overlong", "repack"), "bins"),
        Mode("bucket", _PADDED, (*_PADDED_KEYS, "buckets"), "one_per_row"),
    )
}
