"""The keys of a job file that say where data comes from and how it becomes samples."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    field_validator,
    model_validator,
)

from feedline_server.spec.base import StrictModel
from feedline_server.spec.column_types import parse_type
from feedline_server.spec.conditions import Condition, NotInFile, check_condition
from feedline_server.spec.text_template import Template

MAX_ID = 2**32 - 1
MAX_WINDOW = 1024
TokenId = Annotated[int, Field(ge=0, le=MAX_ID)]
Name = Annotated[str, Field(min_length=1)]
ByName = Name | Literal[False] | None
"""A column that is used by its usual name (None), by another, or not at all (False)."""
TextUnit = Literal["line", "paragraph", "file"]
Format = Literal[
    "jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "npy", "megatron", "datatrove",
    "bin", "files", "webdataset",
]  # fmt: skip
IdType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]

_NEEDS = {
    "prompt": ("completion",),
    "completion": ("prompt",),
    "labels": ("tokens",),
    "loss_mask": ("tokens",),
    "tools": ("messages", "prompt"),
    "system": ("messages", "prompt"),
    "train_on": ("messages",),
    "window": ("streaming",),
}
"""Keys that mean nothing unless one of some others is given."""
_EXCLUSIVE = [
    ("text", "tokens", "messages", "prompt"),
    ("tokens", "messages", "prompt", "target", "label"),
    ("tokens", "messages", "prompt", "text_pair"),
]
_HUB_WORD = r"\w([\w.-]{0,94}\w)?"


def _not_vanishing(weight: float) -> float:
    """A share of a still smaller weight would round to zero, and leave nothing to draw from."""
    if 0 < weight < 1e-100:
        raise ValueError("a weight is 0, or at least 1e-100. Weights are relative: scale them up.")
    return weight


Weight = Annotated[float, Field(ge=0, le=1e100), AfterValidator(_not_vanishing)]


def check_paths(given: Any) -> Any:
    """Refuse what is neither a path nor a list of them."""
    paths = given if isinstance(given, list | tuple) else [given]
    if not paths or not all(isinstance(p, str) and p and "\0" not in p for p in paths):
        raise ValueError("expected a file, a folder, a glob or a list of these")
    return given


class ByColumn(StrictModel):
    """`expand` into one source for each value of a column."""

    column: Name


class SourceSpec(StrictModel):
    """One dataset of a mixture."""

    path: str | tuple[str, ...] | None = None
    hub: str | None = None
    config: Name | None = None
    revision: Name | None = None
    split: Name | None = None
    weight: Weight | None = None
    max_epochs: Annotated[float, Field(gt=0)] | None = None
    text: Name | None = None
    tokens: Name | None = None
    messages: Name | None = None
    prompt: Name | None = None
    completion: Name | None = None
    labels: ByName = None
    loss_mask: ByName = None
    tools: ByName = None
    system: ByName = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    target: Name | None = None
    label: Name | None = None
    text_pair: Name | None = None
    columns: tuple[Name, ...] | dict[Name, str | None] | None = None
    where: dict[Name, Condition] | None = None
    transform: str | None = None
    expand: Literal["file", "split"] | ByColumn | None = None
    eval_path: str | tuple[str, ...] | None = None
    eval_split: Name | None = None
    streaming: bool = False
    window: Annotated[int, Field(ge=1, le=MAX_WINDOW)] = 4
    format: Format | None = None
    delimiter: str | None = None
    encoding: Name | None = None
    header: bool | Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    quoting: bool | None = None
    skip_lines: Annotated[int, Field(ge=0)] = 0
    text_unit: TextUnit = "line"
    dtype: IdType | None = None
    header_bytes: Annotated[int, Field(ge=0, lt=2**31)] = 0
    split_on: TokenId | None = None
    in_place: bool = True
    on_bad_record: Literal["error", "skip"] = "error"

    @property
    def casts(self) -> dict[str, str | None]:
        """The names in `columns`, each with the type that it is cast to, if any."""
        return self.columns if isinstance(self.columns, dict) else dict.fromkeys(self.columns or ())

    @property
    def group_column(self) -> str | None:
        return self.expand.column if isinstance(self.expand, ByColumn) else None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    @property
    def value_lists(self) -> dict[str, NotInFile]:
        """The conditions of `where` that name a file, by column."""
        return {k: v for k, v in (self.where or {}).items() if isinstance(v, NotInFile)}

    @property
    def evaluation(self) -> "SourceSpec":
        """The same source, read from its `eval_path` and `eval_split`."""
        keys: dict[str, Any] = {"split": self.eval_split or self.split}
        if self.eval_path is not None:
            keys |= {"path": self.eval_path, "hub": None, "config": None, "revision": None}
        return self.model_copy(update=keys)

    def with_path(self, path: str | tuple[str, ...]) -> "SourceSpec":
        """Return the same source, read from other files."""
        of_the_hub = dict.fromkeys(("hub", "config", "revision", "split") if self.hub else ())
        return self.model_copy(update={"path": path, **of_the_hub})

    @field_validator("path", "eval_path", mode="before")
    @classmethod
    def _check_path(cls, given: Any) -> Any:
        return None if given is None else check_paths(given)

    @field_validator("hub")
    @classmethod
    def _check_hub(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(f"{_HUB_WORD}/{_HUB_WORD}", name, re.ASCII):
            raise ValueError(
                "expected a dataset's owner and name, such as Salesforce/wikitext. "
                "For files and folders, use `path`"
            )
        return name

    @field_validator("revision")
    @classmethod
    def _check_revision(cls, name: str | None) -> str | None:
        if name is not None and re.search(r"^\.|\.\.|[\x00-\x20]", name):
            raise ValueError("expected a branch, a tag or a commit")
        return name

    @field_validator("text", "prompt", "completion", "target", "text_pair")
    @classmethod
    def _check_template(cls, text: str | None) -> str | None:
        if text is not None:
            Template(text)
        return text

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, columns: Any) -> Any:
        if columns is not None and not 0 < len(columns) == len(set(columns)):
            raise ValueError("expected one or more columns, each named once")
        if isinstance(columns, dict):
            for kind in filter(None, columns.values()):
                parse_type(kind)
        return columns

    @field_validator("where", mode="before")
    @classmethod
    def _check_conditions(cls, given: Any) -> Any:
        for condition in given.values() if isinstance(given, Mapping) else ():
            check_condition(condition)
        return given

    @field_validator("transform")
    @classmethod
    def _check_transform(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
            raise ValueError("expected module:function, such as cleaning:strip_markup")
        return name

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, given: str | None) -> str | None:
        delimiter = "\t" if given in ("\\t", "tab") else given
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("expected one character, such as ';', or `tab`")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("expected a text encoding, such as utf-8 or windows-1252") from None
        return name and codecs.lookup(name).name

    @model_validator(mode="after")
    def _check_it_can_be_stored(self) -> "SourceSpec":
        try:
            self.model_dump_json(warnings=False)
        except ValueError:
            raise ValueError("some text here is not valid Unicode. Send it as UTF-8.") from None
        return self

    @model_validator(mode="after")
    def _check_origin(self) -> "SourceSpec":
        if self.path is None and self.hub is None:
            raise ValueError("a source needs `path` (files) or `hub` (a Hugging Face dataset).")
        if self.path is not None and self.hub is not None:
            raise ValueError("`path` and `hub` both say where the data is. Keep one.")
        for key in ("config", "revision"):
            if self.hub is None and getattr(self, key) is not None:
                raise ValueError(f"`{key}` is for a `hub` dataset, not for `path`. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_content(self) -> "SourceSpec":
        for keys in _EXCLUSIVE:
            if len(given := [f"`{key}`" for key in keys if getattr(self, key)]) > 1:
                raise ValueError(f"{given[0]} and {given[1]} both say what to train on. Keep one.")
        for key, others in _NEEDS.items():
            is_given = getattr(self, key) != SourceSpec.model_fields[key].default
            if is_given and not any(getattr(self, other) for other in others):
                needed = "` or `".join(others)
                raise ValueError(f"`{key}` needs `{needed}`. Add that, or remove `{key}`.")
        if self.expand == "split" and self.split is not None:
            raise ValueError("`expand: split` takes every split and `split` one. Keep one of them.")
        if self.expand == "split" and self.eval_split is not None:
            raise ValueError(
                "`expand: split` trains on every split, also on `eval_split`. Choose the one to "
                "train on with `split`."
            )
        return self

    @model_validator(mode="after")
    def _check_bare_ids(self) -> "SourceSpec":
        if self.format == "bin" and self.dtype is None:
            raise ValueError("`format: bin` needs `dtype`, the type of its ids, such as uint16.")
        if self.format != "bin" and (self.dtype or self.header_bytes):
            key = "dtype" if self.dtype else "header_bytes"
            raise ValueError(f"`{key}` is for `format: bin`. Set that, or remove `{key}`.")
        return self

    @model_validator(mode="after")
    def _check_streaming(self) -> "SourceSpec":
        if self.streaming and self.expand:
            raise ValueError(
                "`expand` needs the sizes of the parts, which `streaming` does not know. "
                "List the parts as sources, each with a weight."
            )
        if self.streaming and (self.max_epochs or 1) < 1:
            raise ValueError(
                "a part of an epoch needs the source's size, which `streaming` does not know. "
                "Give `max_epochs` of 1 or more, or fewer files."
            )
        return self
