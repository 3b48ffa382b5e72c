"""What a job stores about its data: with these and the cache, no source file is read again.

These models are stored in journals and exports, so their fields keep their names.
"""

import base64
from functools import lru_cache
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, model_validator

from feedline_server.data.cache.entries import KEY
from feedline_server.spec.modes import Mode
from feedline_server.spec.samples import SampleSpec

Key = Annotated[str, Field(pattern=f"^{KEY.pattern}$")]
"""It names a folder of the cache, and an export brings it over the network."""


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


@lru_cache(maxsize=256)
def decode_schema(encoded: str | None) -> pa.Schema:
    if encoded is None:
        return pa.schema([])
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))


RULES = 2
"""The version of the rules by which records become text and labels. It rises with a correction."""


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class ManifestFile(_Stored):
    """An input file: where it was, for people, and the cache entry made from it."""

    path: str
    shard: Key
    hash: str | None = None
    version: str | None = None
    """With the hash of its content, what tells later that the file has changed."""
    in_place: dict[str, tuple[int, int, int]] = {}
    """If it is read in place: its stamp when hashed (""), and those of its companions by suffix."""

    def __hash__(self) -> int:
        return hash((self.path, self.shard))


class StreamedFile(_Stored):
    """An input file as it was listed. See `InputFile`."""

    name: str
    format: str
    size: int
    version: str
    companions: "tuple[StreamedFile, ...]" = ()


class StreamManifest(_Stored):
    """All that it takes to prepare any one file of a streamed source."""

    spec: dict[str, Any]
    files: tuple[StreamedFile, ...]
    rules: int = 1
    """The `RULES` under which it was listed. Its files are prepared under those of the day."""


class FileStats(_Stored):
    """What a streamed file held when it was first read."""

    hash: str
    samples: int
    tokens: int = 0
    skipped: dict[str, int] = {}
    warnings: tuple[str, ...] = ()
    corrections: tuple[str, ...] = ()

    @property
    def counts(self) -> object:
        """What the order and the status rest on, and so may never change."""
        return self.hash, self.samples, self.tokens, self.skipped


class SourceManifest(_Stored):
    """One prepared source: its cache entries, its sizes and what was left out of it.

    The fingerprint covers content and settings, never paths. So a source keeps its position, and a
    checkpoint stays valid, when the same data is read from another place.
    """

    fingerprint: str
    samples: int
    tokens: int = 0
    max_id: int | None = None
    """The highest id in its files, or in the first window of a streamed source. None if unknown."""
    skipped: dict[str, int] = {}
    warnings: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """In the format `files`, the labels of its spec. Of the parts of one, the first has them."""
    files: tuple[ManifestFile, ...]
    layout: Key | None = None
    """The entry that holds its samples; None if they are simply all the records of its files."""
    row_schema: str | None = None
    sizes: tuple[int, ...] = ()
    """The samples in each of the job's buckets. They are numbered bucket by bucket."""
    parent: str | None = None
    """The source that `expand` made this one from."""
    eval: "SourceManifest | None" = None
    """Its evaluation set, unless that is empty."""
    stream: StreamManifest | None = None
    """If it is streamed. It then has no samples or files of its own."""

    @model_validator(mode="before")
    @classmethod
    def _one_bucket_by_default(cls, given: Any) -> Any:
        return {"sizes": (given.get("samples"),), **given} if isinstance(given, dict) else given


class TokenizerConventions(_Stored):
    """What a call of the model's tokenizer does that its tokenizer.json does not say."""

    token_types: bool = False
    """Whether it gives `token_type_ids`."""
    truncation_side: Literal["left", "right"] = "right"
    target_prefix: tuple[int, ...] = ()
    target_suffix: tuple[int, ...] = ()
    """The ids that it puts around a target, such as a language code and an end token."""


class BatchSchema(_Stored):
    """What every batch of a job looks like.

    It is settled once, from the job's first sources. A model is built for those fields and types,
    so a source that is added later must fit it or is refused.
    """

    shaping: SampleSpec
    fields: tuple[str, ...]
    tokenizer_key: Key | Literal["bytes"] | None = None
    conventions: TokenizerConventions = TokenizerConventions()
    eos_id: int | None = None
    pad_id: int = 0
    row_schema: str | None = None
    required: tuple[str, ...] = ()
    """The columns that every initial source has."""
    buckets: tuple[tuple[int, int], ...] = ()
    """Length limit and rows per step, once those too small for a step are merged upward."""

    @property
    def mode(self) -> Mode:
        """What the job's mode does."""
        return self.shaping.traits

    def arrow_schema(self) -> pa.Schema:
        """The columns of mode `rows`, or the extras beside the tokens."""
        return decode_schema(self.row_schema)
