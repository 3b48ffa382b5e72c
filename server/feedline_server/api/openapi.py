"""What the OpenAPI document says beyond the routes' own types: examples, refusals, the token."""

from typing import Any

from fastapi import Body, Security
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

DESCRIPTION = (
    "Create jobs, watch them, and change their mixture while training runs. A change takes effect "
    "at one reported step on every rank, and one that is refused changes nothing. Batches "
    "themselves travel over gRPC."
)
TAGS = [
    {"name": "jobs", "description": "Make, show and delete jobs."},
    {"name": "changes", "description": "Change a job while it is trained on."},
    {"name": "archive", "description": "Move a job in time, or between stores."},
    {"name": "health", "description": "For probes and for Prometheus."},
]

# The gate checks the token. This only tells clients to send it.
TOKEN = Security(
    HTTPBearer(
        scheme_name="token",
        description="FEEDLINE_TOKEN or, for GET, FEEDLINE_READER_TOKEN, if the server has one.",
        auto_error=False,
    )
)

_MEANINGS = {
    400: "The body is not text.",
    401: "The token is missing or wrong.",
    403: "The token, the page's origin, a path or an import is not allowed.",
    404: "There is no such job, source, change or step.",
    409: "The job's state forbids it: the step is below the horizon, say, or the name is taken.",
    413: "The request is over a limit.",
    422: "The request is wrong in itself, or its data is.",
    503: "The store is out of reach. Try again.",
}


class Refusal(BaseModel):
    """Why a request was not carried out."""

    detail: str = Field(description="The cause and the fix.")
    earliest_step: int | None = Field(None, description="With 409: the first step still open.")


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe some error answers; by default, all."""
    return {s: {"model": Refusal, "description": _MEANINGS[s]} for s in statuses or _MEANINGS}


def _body(examples: dict[str, dict[str, Any]]) -> Any:
    return Body(
        openapi_examples={
            summary.lower().replace(" ", "_"): {"summary": summary, "value": value}
            for summary, value in examples.items()
        }
    )


_WEB = {"path": "data/web/*.jsonl", "weight": 3}
_MATH = {"path": "data/math.jsonl", "text": "{question}\n{answer}", "weight": 1}
_CODE = {"path": "data/code.jsonl", "weight": 1}

JOB = _body(
    {
        "Packed text from two sources": {
            "name": "pretrain",
            "batch_size": 64,
            "mode": "pack",
            "seq_len": 2048,
            "tokenizer": "bytes",
            "sources": {"web": _WEB, "math": _MATH},
        },
        "Records as they are": {"name": "rows", "batch_size": 8, "sources": {"web": _WEB}},
    }
)
CHANGE = _body(
    {
        "Ramp to new weights": {"weights": {"web": 1, "math": 1}, "step": 9000, "ramp_steps": 500},
        "Replace one source by another": {"sources": {"math": None, "code": _CODE}},
        "Skip data": {"skip_steps": 200, "note": "loss spike"},
        "Move the end": {"steps": 20000},
    }
)
MIXTURE = _body(
    {
        "As soon as possible": {"weights": {"web": 1, "math": 1}},
        "From a step on": {"weights": {"web": 1, "math": 3}, "step": 9000, "note": "anneal"},
    }
)
SOURCE = _body(
    {
        "Add a source": _CODE,
        "Swap the data and keep the weight": {"path": "data/web-clean/*.jsonl"},
    }
)
REWIND = _body(
    {
        "Replay the changes": {"step": 1000},
        "Drop the changes": {"step": 1000, "drop_changes": True},
    }
)
FORK = _body({"Part at a step": {"name": "ablation", "step": 1000}})
EXPORT = Body(description="What `GET /v1/jobs/{job}/export` gave, unchanged.")
