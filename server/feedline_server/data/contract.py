"""Settling what a job's batches look like, and holding data to that."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from .cache import Cache
from .errors import DataError
from .parts import Parts
from .pins import Contract, Pin, decode_schema, encode_schema
from .schema import conform, unify
from .shaping import Shaping
from .shards import Report
from .spec import suggest
from .tokenizing import BYTES, BYTES_EOS, BYTES_PAD

_PACK_FIELDS = ("input_ids", "labels", "position_ids")


def draft_contract(cache: Cache, shaping: Shaping, tokenizer_key: str | None) -> Contract:
    """All that is known before the data is read: everything but the columns of `rows`."""
    eos_id = pad_id = None
    if tokenizer_key == BYTES:
        eos_id, pad_id = BYTES_EOS, BYTES_PAD
    elif tokenizer_key is not None:
        meta = cache.meta("tokenizers", tokenizer_key)
        eos_id, pad_id = meta["eos_id"], meta["pad_id"]
    eos_id = eos_id if shaping.eos_id is None else shaping.eos_id
    return Contract(
        shaping=Shaping(**shaping.model_dump(include=set(Shaping.model_fields))),
        fields=() if shaping.mode == "rows" else _PACK_FIELDS,
        tokenizer_key=tokenizer_key,
        eos_id=eos_id,
        pad_id=next(id_ for id_ in (shaping.pad_id, pad_id, eos_id, 0) if id_ is not None),
    )


def unify_named(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """The union of some schemas; an error names the first that does not fit the others."""
    union = None
    for name, schema in schemas:
        try:
            union = schema if union is None else unify([union, schema])
        except DataError as error:
            raise DataError(f"{name}: {error}") from error
    return union


def with_columns(draft: Contract, pins: Mapping[str, Pin]) -> Contract:
    schemas = {f"source {name!r}": decode_schema(pin.row_schema) for name, pin in pins.items()}
    union = unify_named(schemas.items())
    everywhere = set(union.names).intersection(*(schema.names for schema in schemas.values()))
    return draft.model_copy(
        update={
            "fields": tuple(union.names),
            "row_schema": encode_schema(union),
            "required": tuple(name for name in union.names if name in everywhere),
        }
    )


def check_columns(contract: Contract, schema: pa.Schema) -> None:
    """Raise unless data of this schema has the job's columns, with the same kinds of value."""
    target = contract.arrow_schema()
    for name in schema.names:
        if name not in contract.fields:
            raise DataError(f"the job has no column {name!r}. {suggest(name, contract.fields)}")
    for name in contract.required:
        if name not in schema.names:
            raise DataError(f"it lacks the column {name!r}, which the job's sources have. Add it.")
    for wanted, joined in zip(target, unify([target, schema]), strict=True):
        if joined.nullable and not wanted.nullable:
            raise DataError(
                f"column {wanted.name!r} is null or absent in some records, and the job's "
                "batches always have it. Fill it in."
            )
        if pa.types.is_fixed_size_list(wanted.type) and not (
            pa.types.is_fixed_size_list(joined.type)
        ):
            raise DataError(
                f"column {wanted.name!r} must hold {wanted.type.list_size} numbers in every "
                "record, as in the job's other sources."
            )


def check_values(cache: Cache, path: str, shard: str, contract: Contract, report: Report) -> None:
    """Cast a shard now, so that a value which does not fit cannot stop training later."""
    schema, done = contract.arrow_schema(), 0
    for _, _, batch in Parts(cache, [shard]):
        try:
            conform(batch, schema)
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
        done += batch.nbytes
        report(done)
