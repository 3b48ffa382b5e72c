"""The HTTP application."""

from collections.abc import Collection
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from feedline_server.api import rest
from feedline_server.api.gate import Gate
from feedline_server.api.problems import Problem
from feedline_server.api.tokens import Tokens
from feedline_server.jobs import errors
from feedline_server.jobs.operations import Operations
from feedline_server.jobs.spec import explain


def make_app(operations: Operations, tokens: Tokens, hosts: Collection[str]) -> FastAPI:
    """Return the application."""
    app = FastAPI(title="Feedline", version=version("feedline"), redoc_url=None)
    app.add_middleware(Gate, tokens=tokens, hosts=hosts)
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
    return Problem(error)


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
