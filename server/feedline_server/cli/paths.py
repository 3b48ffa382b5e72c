"""Making a spec's paths absolute, since the server does not know where the user stands."""

import glob
import os
from pathlib import Path
from typing import Any


def anchor_job(job: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return a job whose paths start from a folder. A tokenizer that is not there is a name."""
    job = anchor_change(job, base)
    if "schedule" in job:
        job["schedule"] = [anchor_change(change, base) for change in job["schedule"]]
    if (name := job.get("tokenizer", "bytes")) != "bytes":
        local = _anchor(name, base)
        if _exists(local) or name.endswith(".json") or name.startswith((".", "~")):
            job["tokenizer"] = local
    if "chat_template" in job:
        job["chat_template"] = _anchor(job["chat_template"], base)
    return job


def anchor_source(source: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return a source whose paths start from a folder."""
    keys = source.keys() & {"path", "eval_path"}
    source = source | {key: _anchor(source[key], base) for key in keys}
    if isinstance(where := source.get("where"), dict):
        source["where"] = {name: _anchor_list(each, base) for name, each in where.items()}
    return source


def _anchor_list(condition: Any, base: Path) -> Any:
    if not isinstance(condition, dict) or "not_in_file" not in condition:
        return condition
    return condition | {"not_in_file": _anchor(condition["not_in_file"], base, is_glob=False)}


def _exists(path: str | Path) -> bool:
    """What this user may not look at is for the server to judge."""
    return os.path.exists(path)  # noqa: PTH110 - never raises


def anchor_change(change: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return a change, or a job, whose paths start from a folder. The server judges its form."""
    change = dict(change)
    if isinstance(sources := change.get("sources"), dict):
        change["sources"] = {
            name: anchor_source(spec, base) if isinstance(spec, dict) else spec
            for name, spec in sources.items()
        }
    if isinstance(append := change.get("append"), dict):
        change["append"] = {name: _anchor(paths, base) for name, paths in append.items()}
    return change


def _anchor(path: Any, base: Path, *, is_glob: bool = True) -> Any:
    if isinstance(path, list | tuple):
        return [_anchor(each, base) for each in path]
    if not isinstance(path, str) or not path or "://" in path:
        return path
    if path.startswith("~/"):
        base, path = Path.home(), path[2:]
    base = base.absolute()
    if is_glob and glob.escape(path) != path and not _exists(base / path):
        base = Path(glob.escape(str(base)))  # The folder's own name is no pattern.
    return str(base / path)
