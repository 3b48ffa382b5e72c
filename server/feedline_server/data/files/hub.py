"""Datasets on the Hugging Face Hub, as files of one commit for Feedline's own readers."""

import re
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline_server.data.files.backend import Reader
from feedline_server.data.formats import InputFile, format_of
from feedline_server.data.formats.token_files.companions import with_companions
from feedline_server.errors import DataError
from feedline_server.spec.source import SourceSpec

if TYPE_CHECKING:
    from feedline_server.data.files.hub_api import Repo
    from feedline_server.data.files.hub_splits import Layout

PREFIX = "hf://datasets/"

_NAME = re.compile(rf"{PREFIX}([\w.-]+/[\w.-]+)@([0-9a-f]{{40}})/(.+)", re.DOTALL)
_MAX_CARD = 16 << 20
_KEY_FOR_PARAMETER = {
    "column_names": "header",
    "delimiter": "delimiter",
    "encoding": "encoding",
    "filters": "where",
    "header": "header",
    "names": "header",
    "quoting": "quoting",
    "sample_by": "text_unit",
    "sep": "delimiter",
    "skiprows": "skip_lines",
}
_AS_WE_READ = {"encoding": "utf-8", "header": "infer", "sample_by": "line", "skiprows": 0}


def list_files(spec: SourceSpec, hurried: bool = False) -> list[InputFile]:
    """The files of the spec's config and split, in the commit that its revision names now."""
    [files] = _list(spec, [spec.split or "train"], hurried).values()
    return files


def list_splits(spec: SourceSpec, hurried: bool = False) -> dict[str, list[InputFile]]:
    """The files of every split, all from one commit even if the branch moves meanwhile."""
    return _list(spec, None, hurried)


def root_of(file: InputFile) -> str:
    """Return the top folder of the commit that a file is in."""
    return "/".join(file.name.split("/")[:5])


def commit_of(name: str) -> str:
    """Return the commit that a file is in."""
    return name.split("/")[4].partition("@")[2]


def reader(file: InputFile) -> Reader:
    from feedline_server.data.files import hub_api

    if not (parts := _NAME.fullmatch(file.name)) or ".." in file.name.split("/"):
        raise DataError(f"{file.name} is not a file of a Hub dataset. Name the dataset with `hub`.")
    repo, commit, path = parts.groups()
    return partial(hub_api.content, repo, commit, path, file.size)


def _list(spec: SourceSpec, wanted: list[str] | None, hurried: bool) -> dict[str, list[InputFile]]:
    commit, layout = _open(spec, hurried)
    config = layout.config(spec.config)

    def listed(path: str) -> InputFile:
        name = f"{PREFIX}{spec.hub}@{commit}/{path}"
        return InputFile(name, Path(name), spec.format or _format(name), layout.sizes[path], commit)

    def find(name: str) -> InputFile | None:
        path = name.removeprefix(f"{PREFIX}{spec.hub}@{commit}/")
        return listed(path) if path in layout.sizes else None

    found = {
        split: with_companions([listed(path) for path in layout.files(config, split)], find)
        for split in wanted or layout.splits(config)
    }
    _check_parameters(spec, layout.parameters(config))
    return found


def _open(spec: SourceSpec, hurried: bool) -> tuple[str, "Layout"]:
    """The Hub is asked for the commit every time, and for what is in it only once."""
    from feedline_server.data.files import hub_api

    assert spec.hub is not None
    repo = hub_api.Repo(spec.hub, hurried)
    commit = repo.commit_of(spec.revision or "main")
    return commit, _layout(repo, commit)


@lru_cache(maxsize=16)
def _layout(repo: "Repo", commit: str) -> "Layout":
    from feedline_server.data.files.hub_splits import Layout  # importing `datasets` takes seconds

    name, sizes = repo.name, repo.tree(commit)
    if (script := f"{name.partition('/')[2]}.py") in sizes:
        raise DataError(
            f"The Hub dataset {name} is made by a script, {script}, and Feedline runs no code from "
            "the Hub. Try `revision: refs/convert/parquet`, or a copy that holds data files."
        )

    def text(path: str) -> str:
        if sizes.get(path, 0) > _MAX_CARD:
            raise DataError(
                f"{path} of the Hub dataset {name} is over {_MAX_CARD >> 20} MiB. "
                "Download the data files and give them as `path`."
            )
        return repo.text(commit, path) if path in sizes else ""

    return Layout(name, sizes, text("README.md"), text(".huggingface.yaml"))


def _format(name: str) -> str:
    try:
        return format_of(Path(name))
    except DataError:
        raise DataError(f"{name} is not of a known format. Set `format`.") from None


def _check_parameters(spec: SourceSpec, parameters: Mapping[str, Any]) -> None:
    """A card may say how to parse its files. Ignoring that would give other records, silently."""
    for parameter, value in parameters.items():
        if value == _AS_WE_READ.get(parameter):
            continue
        said = f"The card of the Hub dataset {spec.hub} sets `{parameter}` to {value!r:.80}"
        if (key := _KEY_FOR_PARAMETER.get(parameter)) is None:
            raise DataError(
                f"{said}, which Feedline's readers cannot follow. "
                "Try `revision: refs/convert/parquet`, or convert the data and give it as `path`."
            )
        if getattr(spec, key) == SourceSpec.model_fields[key].default:
            raise DataError(f"{said}. Say the same with the source's `{key}`.")
