"""What is noticed while a file is read, beside its records."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Findings:
    """One file's counts and warnings. It is stored with the shard, so it names no path."""

    skip_bad: bool = False
    """Whether a bad record is counted, rather than an error."""
    fast_tokenizer: bool = False
    """Whether the fast engine may tokenize the file."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The records that are left out, by reason."""
    warnings: set[str] = field(default_factory=set)
    """Sentences that each name a cause and a fix. Equal ones from several files are shown once."""
    corrections: set[str] = field(default_factory=set)
    """Where the shard differs from the one that release 0.1.0 made of the same file and keys.

    Each is a few words, such as "NaN is null". A shard without any keeps its key, so that its
    source's fingerprint stays and old checkpoints load. So whatever changes an id, a label or the
    records kept must add one, and nothing else may.
    """
