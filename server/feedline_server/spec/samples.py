"""The keys of a job file that say how records become samples."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, field_validator, model_validator

from feedline_server.spec.base import StrictModel
from feedline_server.spec.modes import MODES, Mode, ModeName
from feedline_server.spec.source import Name, TokenId

Overlong = Literal["split", "truncate", "drop"]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Buckets = Annotated[
    dict[Length, Annotated[int, Field(ge=1, le=2**20)]], Field(min_length=1, max_length=256)
]
DEFAULT_MAX_PIECE = 65_536


class SampleSpec(StrictModel):
    """How a job turns records into samples; the same for all of its sources."""

    mode: ModeName = "rows"
    seq_len: Length | None = None
    buckets: Buckets | None = None
    """Rows per step for each length limit, in ascending order of limit."""
    overlong: Overlong | None = None
    repack: bool = False
    max_piece: Length | None = None
    tokenizer: Name | None = None
    chat_template: Name | None = None
    template_args: dict[Name, JsonValue] | None = None
    target_len: Length | None = None
    classes: Annotated[tuple[str | int, ...], Field(min_length=2)] | None = None
    eos_id: TokenId | None = None
    pad_id: TokenId | None = None
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None

    @property
    def traits(self) -> Mode:
        """What its mode does."""
        return MODES[self.mode]

    @property
    def width(self) -> int:
        """The tokens in the longest row; 0 in mode `rows`."""
        return max(self.buckets) if self.buckets else self.seq_len or 0

    @property
    def piece_limit(self) -> int | None:
        """In `pack` with `repack`, the tokens in the longest piece of a document. Else None."""
        is_cut = self.repack and self.traits.cuts_across_rows
        return self.max_piece or DEFAULT_MAX_PIECE if is_cut else None

    @field_validator("tokenizer")
    @classmethod
    def _refuse_url(cls, name: str | None) -> str | None:
        if name and "://" in name:
            raise ValueError("expected `bytes`, a Hub name, a folder or a file, and not a URL")
        return name

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, classes: tuple[str | int, ...] | None) -> tuple[str | int, ...] | None:
        if classes and len(set(map(str, classes))) < len(classes):
            raise ValueError("expected each class once, since its place is its number")
        return classes

    @field_validator("buckets")
    @classmethod
    def _sort_buckets(cls, buckets: dict[int, int] | None) -> dict[int, int] | None:
        return buckets and dict(sorted(buckets.items()))

    @model_validator(mode="after")
    def _check_mode(self) -> "SampleSpec":
        for key, field in SampleSpec.model_fields.items():
            modes = [mode.name for mode in MODES.values() if key in mode.keys]
            if modes and getattr(self, key) != field.default and key not in self.traits.keys:
                raise ValueError(
                    f"`{key}` has no effect in mode {self.mode!r}. "
                    f"Set `mode` to {' or '.join(modes)}, or remove `{key}`."
                )
        if self.max_piece and not self.repack:
            raise ValueError("`max_piece` needs `repack: true`. Add that, or remove `max_piece`.")
        if (self.chat_template or self.template_args) and self.tokenizer in (None, "bytes"):
            raise ValueError("a chat template needs a model's `tokenizer`, for its special tokens.")
        if self.traits.has_buckets and self.buckets is None:
            raise ValueError(
                "mode 'bucket' needs `buckets`, the rows in a step for each length limit, "
                "such as {128: 512, 256: 256}."
            )
        if self.traits.has_tokens and not self.width:
            raise ValueError(f"mode {self.mode!r} needs `seq_len`, the number of tokens in a row.")
        if self.seq_len not in (None, self.width):
            raise ValueError(
                f"`seq_len` is {self.seq_len}, but the largest of `buckets` makes the longest "
                f"row {self.width}. Remove `seq_len`."
            )
        return self
