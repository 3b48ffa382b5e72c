"""From what `feedline.load` is given to the sources of a job."""

import glob
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from feedline_server.data.files.urls import is_url
from feedline_server.errors import Invalid
from feedline_server.util.text import quote_names, suggest

_log = logging.getLogger("feedline")

ONLY_SOURCE = "data"
_HUB_NAME = re.compile(r"[\w-]+/[\w-]+")
_FOR_EVALUATION = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval|evaluation)(?![a-z])")

Spec = dict[str, Any]
Write = Callable[[str, Any], Path]
"""Given a source's name and data in memory, writes the data and returns its path."""


def source_specs(data: Any, shared: Mapping[str, Any], weights: Any) -> dict[str, Spec]:
    """Return each source's spec, with the `shared` keys that it lacks, and its weight."""
    by_name = data if isinstance(data, Mapping) and not _is_spec(data) else {ONLY_SOURCE: data}
    specs = {name: {**shared, **as_spec(each)} for name, each in by_name.items()}
    if weights is not None:
        _weigh(specs, weights)
    trained = [str(name) for name, spec in specs.items() if spec.get("weight") != 0]
    if _is_dataset_dict(data) and (held_out := [*filter(_FOR_EVALUATION.search, trained)]):
        _log.warning(
            "Every split of the DatasetDict is trained on, also %s. To train on one, give that "
            "alone, such as dataset['train'].",
            quote_names(held_out),
        )
    return specs


def end_streams_after_one_pass(specs: Mapping[str, Spec]) -> None:
    """A job that streams has no epochs of known length, so a loop over it would never end."""
    if any(spec.get("streaming") for spec in specs.values()):
        for spec in specs.values():
            spec.setdefault("max_epochs", 1)


def as_spec(data: Any) -> Spec:
    """Return the spec of one source. Its paths may still be data in memory."""
    return dict(data) if _is_spec(data) else {"path": data}


def with_files(name: str, spec: Spec, write: Write) -> Spec:
    """Return a spec in which files stand for the data that is in memory."""
    if callable(spec.get("transform")):
        raise Invalid(
            f"source {name!r}: its `transform` runs in other processes, so name it as "
            "'module:function'. For a function of each batch, pass `transform` to load() itself."
        )
    keys = [key for key in ("path", "eval_path") if spec.get(key) is not None]
    return spec | {key: as_paths(name, spec[key], write) for key in keys}


def as_paths(name: str, data: Any, write: Write) -> str | list[str]:
    """Return the paths that are given, or that of the data once it is written."""
    if isinstance(data, str) and _HUB_NAME.fullmatch(data) and not _names_files(data):
        raise Invalid(
            f"source {name!r}: there is no file or folder {data!r}. Correct the path or, for a "
            f"dataset on the Hub, give {{'hub': {data!r}}}."
        )
    if isinstance(data, str | os.PathLike):
        return str(data)
    if isinstance(data, list | tuple) and data and _names_files(data[0]):
        return [*map(str, data)]
    if isinstance(data, Mapping):
        raise Invalid(
            f"source {name!r} is a dict with neither `path` nor `hub`. Add one of them or, for a "
            f"DatasetDict, choose a split. Its keys are {quote_names(map(str, data))}."
        )
    try:
        return str(write(name, data))
    except Invalid as error:
        raise Invalid(f"source {name!r}: {error}") from None


def _is_spec(data: Any) -> bool:
    return isinstance(data, Mapping) and ("path" in data or isinstance(data.get("hub"), str))


def _is_dataset_dict(data: Any) -> bool:
    return any(kind.__name__ == "DatasetDict" for kind in type(data).__mro__)


def _names_files(item: Any) -> bool:
    """Tell a list of paths from a list of texts, which needs other advice."""
    if not isinstance(item, str) or "\0" in item:
        return isinstance(item, os.PathLike)
    path = os.path.expanduser(item)  # noqa: PTH111
    return is_url(item) or any(glob.iglob(f"{path}*", recursive=True))  # noqa: PTH207


def _weigh(specs: dict[str, Spec], weights: Any) -> None:
    if not isinstance(weights, Mapping):
        raise Invalid(
            f"`weights` goes by name, such as {dict.fromkeys(specs, 1)!r:.200}. Give a dict."
        )
    for name, weight in weights.items():
        if name not in specs:
            if specs.get(str(name).partition("/")[0], {}).get("expand"):
                raise Invalid(
                    f"weights: {name!r} names a part of an expanded source. Weigh parts with "
                    "schedule=[{'step': 0, 'weights': {...}}]."
                )
            raise Invalid(f"weights: there is no source {name!r}. {suggest(str(name), specs)}")
        if "weight" in specs[name]:
            raise Invalid(f"source {name!r} has a `weight`, and is in `weights` too. Keep one.")
        specs[name]["weight"] = weight
