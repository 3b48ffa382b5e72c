"""The keys that release 0.1.0 knows. Its servers may share a store with this one's."""

from collections.abc import Mapping
from typing import Any

_JOB_KEYS = {
    *("name", "sources", "batch_size", "seed", "shuffle", "temperature", "schedule"),
    *("mode", "seq_len", "buckets", "overlong", "tokenizer", "eos_id", "pad_id", "eval_fraction"),
    *("steps", "epochs", "steps_per_epoch", "on_exhausted"),
}
_SOURCE_KEYS = {
    *("path", "hub", "config", "revision", "split", "weight", "max_epochs", "eval_path"),
    *("text", "tokens", "messages", "columns", "where", "transform", "expand", "streaming"),
    *("format", "delimiter", "encoding", "header", "quoting", "skip_lines", "text_unit"),
    "on_bad_record",
}
_CHANGE_KEYS = {
    *("weights", "sources", "steps", "steps_per_epoch", "skip_steps", "ramp_steps"),
    *("step", "drop_later", "note"),
}


def knows_change(written: Mapping[str, Any]) -> bool:
    """Tell whether that release knows a change's own keys."""
    return written.keys() <= _CHANGE_KEYS


def knows_sources(written: Mapping[str, Any]) -> bool:
    """Tell whether it knows every key of a job's or a change's sources."""
    return all(spec.keys() <= _SOURCE_KEYS for spec in written.get("sources", {}).values() if spec)


def knows_job(written: Mapping[str, Any]) -> bool:
    """Tell whether it knows every key of a job, of its schedule and of their sources."""
    schedule = written.get("schedule", ())
    return (
        written.keys() <= _JOB_KEYS
        and all(map(knows_change, schedule))
        and all(map(knows_sources, (written, *schedule)))
    )
