"""The HTTP application: its routes, and how refusals become answers."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from feedline_server.api import rest
from feedline_server.jobs import errors
from feedline_server.jobs.operations import Operations
from feedline_server.jobs.spec import explain

_STATUSES = {
    errors.Denied: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Invalid: 422,
    errors.Unavailable: 503,
}


class _Problem(JSONResponse):
    """An error's answer. It may quote text that is not valid Unicode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def make_app(operations: Operations) -> FastAPI:
    """Return the application."""
    app = FastAPI(title="Feedline", version=version("feedline"), redoc_url=None)
    app.include_router(rest.job_routes(operations))
    app.include_router(rest.change_routes(operations))
    app.include_router(rest.archive_routes(operations))
    for kind in errors.EXPECTED:
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse_malformed)

    @app.get("/healthz", tags=["health"])
    async def alive() -> dict[str, str]:
        """Answer if the server is alive."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["health"])
    def ready() -> dict[str, str]:
        """Answer if the store is reachable."""
        operations.registry.store.ping()
        return {"status": "ok"}

    return app


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    refusal = errors.as_refusal(error)
    body: dict[str, object] = {"detail": str(refusal)}
    if isinstance(refusal, errors.Conflict) and refusal.earliest_step is not None:
        body["earliest_step"] = refusal.earliest_step
    return _Problem(body, next(s for kind, s in _STATUSES.items() if isinstance(refusal, kind)))


async def _refuse_malformed(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        detail = (
            f"The body is not valid JSON: {first['ctx']['error']}, at character {first['loc'][1]}."
        )
    elif first["loc"] == ("body",) and not isinstance(error.body, dict):
        detail = "Send a JSON object as the body, with the header Content-Type: application/json."
    else:
        detail = explain({**found, "loc": found["loc"][1:]} for found in error.errors())
    return await _refuse(request, errors.Invalid(detail))
