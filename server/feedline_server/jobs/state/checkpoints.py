"""What a checkpoint knows of its job: enough to refuse one whose batches differ, and to say how.

It holds no name, path or end, so a fork accepts its parent's checkpoints.
"""

from dataclasses import dataclass

from feedline_server.errors import Conflict
from feedline_server.jobs.state.journal import Prepared
from feedline_server.spec.job import JobSpec
from feedline_server.util.hashing import json_hash
from feedline_server.util.text import quote_names

CHECKPOINT_FORMAT = "1"


@dataclass(frozen=True)
class Position:
    """A step, and the hashes of the job that a reader has seen up to it."""

    step: int
    identity: str = ""
    history: str = ""


class Identity:
    """Separate hashes of each setting that shapes a job's batches, and of each initial source."""

    def __init__(self, spec: JobSpec, prepared: Prepared) -> None:
        sources = prepared.mixture().sources.values()
        # The order of these is part of the format.
        settings = {
            "seed": spec.seed,
            "shuffle": spec.shuffle,
            "batch_size": prepared.rows,
            "mode": spec.mode,
            "seq_len": spec.seq_len,
            "buckets": prepared.contract.buckets,
            "tokenizer": prepared.contract.tokenizer_key,
            "eval_fraction": spec.eval_fraction,
            "pad_id": prepared.contract.pad_id,
            "on_exhausted": spec.on_exhausted,
            "weights": prepared.weights,
        }
        if spec.balance:  # Only then, so that other jobs take the checkpoints of release 0.1.0.
            settings["balance"] = True
        self._settings = {name: json_hash(value, 4) for name, value in settings.items()}
        self._sources = {
            s.name: json_hash([s.key, s.max_epochs, *(r.window for r in s.revisions)], 6)
            for s in sources
        }
        parts = CHECKPOINT_FORMAT, *("-".join(h.values()) for h in (self._settings, self._sources))
        self.text = ".".join(parts)

    def check(self, text: str) -> None:
        """Refuse the identity of a job with other batches."""
        if text == self.text:
            return
        version, *parts = text.split(".")
        if version != CHECKPOINT_FORMAT or len(parts) != 2:
            raise Conflict(
                "The checkpoint's `job` is damaged, or a newer Feedline wrote it. "
                "Pass what state_dict() returned, unchanged."
            )
        settings, sources = (part.split("-") for part in parts)
        given = dict(zip(self._settings, settings, strict=False))
        differing = [name for name, value in self._settings.items() if given.get(name) != value]
        if len(settings) > len(self._settings):
            differing.append("balance")
        if unknown := [name for name, value in self._sources.items() if value not in sources]:
            differing.append(f"the source(s) {quote_names(unknown)}")
        elif len(sources) != len(self._sources):
            differing.append("the number of sources")
        raise Conflict(
            f"The checkpoint is of a job that differs from this one in {', '.join(differing)}, so "
            "it would repeat or skip samples. Resume on the job that wrote it, or call "
            "seek(step) to go on here regardless."
        )
