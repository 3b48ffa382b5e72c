"""The keys of a job file that say where data comes from and how it becomes samples."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from .template import Template

MAX_ID = 2**32 - 1
TokenId = Annotated[int, Field(ge=0, le=MAX_ID)]
Name = Annotated[str, Field(min_length=1)]
TextUnit = Literal["line", "paragraph", "file"]


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    return f"Choose from: {', '.join(list(by_lower.values())[:30]) or 'nothing'}."


def _bool_became_number(given: object, parsed: object) -> bool:
    if isinstance(given, Mapping) and isinstance(parsed, Mapping):
        return any(map(_bool_became_number, given.values(), parsed.values()))
    if isinstance(given, list | tuple) and isinstance(parsed, list | tuple):
        return any(map(_bool_became_number, given, parsed))
    return isinstance(given, bool) and not isinstance(parsed, bool)


class Strict(BaseModel):
    """Settings written by people: a slip is refused, never read as something else."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known:
                    raise ValueError(f"unknown key {key!r}. {suggest(str(key), known)}")
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_bool_for_number(cls, given: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        parsed = parse(given)
        if _bool_became_number(given, parsed):
            raise ValueError("expected a number, not true or false")
        return parsed


class SourceSpec(Strict):
    """One dataset of a mixture."""

    path: str | tuple[str, ...]
    split: Name | None = None
    weight: Annotated[float, Field(ge=0)] | None = None
    max_epochs: Annotated[float, Field(gt=0)] | None = None
    text: Name | None = None
    tokens: Name | None = None
    text_unit: TextUnit = "line"

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    @field_validator("path", mode="before")
    @classmethod
    def _check_path(cls, given: Any) -> Any:
        paths = given if isinstance(given, list | tuple) else [given]
        if not paths or not all(isinstance(p, str) and p and "\0" not in p for p in paths):
            raise ValueError("expected a file, a folder, a glob or a list of these")
        return given

    @field_validator("text")
    @classmethod
    def _check_template(cls, text: str | None) -> str | None:
        if text is not None:
            Template(text)
        return text

    @model_validator(mode="after")
    def _check_content(self) -> "SourceSpec":
        if self.text is not None and self.tokens is not None:
            raise ValueError("`text` and `tokens` both say what to train on. Keep one of them.")
        return self


class Shaping(Strict):
    """How a job turns records into samples; the same for all of its sources."""

    mode: Literal["rows", "pack"] = "rows"
    seq_len: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    tokenizer: Name | None = None
    eos_id: TokenId | None = None
    pad_id: TokenId | None = None

    @model_validator(mode="after")
    def _check_mode(self) -> "Shaping":
        if self.mode != "rows" and self.seq_len is None:
            raise ValueError(f"mode {self.mode!r} needs `seq_len`, the number of tokens in a row.")
        for key in ("seq_len", "tokenizer", "eos_id", "pad_id"):
            if self.mode == "rows" and getattr(self, key) is not None:
                raise ValueError(
                    f"`{key}` has no effect in mode 'rows', which serves records as they are. "
                    f"Set `mode: pack`, or remove `{key}`."
                )
        return self
