"""The HTTP application."""

import asyncio
from collections.abc import Collection
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse, Response
from fastapi_offline import FastAPIOffline

from feedline_server import errors
from feedline_server.api import dashboard, openapi, rest
from feedline_server.api.auth import Tokens
from feedline_server.api.gate import Gate
from feedline_server.api.metrics import Metrics
from feedline_server.api.problems import ErrorResponse
from feedline_server.jobs.admin.operations import Operations
from feedline_server.spec.base import explain


def make_app(
    operations: Operations,
    metrics: Metrics,
    tokens: Tokens,
    hosts: Collection[str],
    readers_loop: asyncio.AbstractEventLoop,
) -> FastAPI:
    """Return the application."""
    # Swagger UI comes from here: a script from elsewhere could read the dashboard's token.
    app = FastAPIOffline(
        title="Feedline",
        version=version("feedline"),
        description=openapi.DESCRIPTION,
        openapi_tags=openapi.TAGS,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,
        redoc_url=None,
        static_url="/static/docs",
        # Every URL is relative, so that a proxy can put the server under any path.
        servers=[{"url": "."}],
    )
    app.add_middleware(Gate, tokens=tokens, hosts=hosts)
    for routes in (rest.job_routes, rest.change_routes, rest.planning_routes, rest.archive_routes):
        app.include_router(
            routes(operations), dependencies=[openapi.TOKEN], responses=openapi.refusals()
        )
    app.include_router(dashboard.routes(operations.registry, tokens))
    app.add_exception_handler(errors.ServerError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse_malformed)

    @app.get("/docs", include_in_schema=False)
    def get_docs() -> Response:
        return get_swagger_ui_html(
            title="Feedline's API",
            openapi_url="openapi.json",
            swagger_js_url="static/docs/swagger-ui-bundle.js",
            swagger_css_url="static/docs/swagger-ui.css",
            swagger_favicon_url="static/icon.svg",
        )

    @app.get("/healthz", tags=["health"])
    async def check_alive() -> dict[str, str]:
        """Answer if the server is alive."""
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), readers_loop))
        return {"status": "ok"}

    @app.get("/readyz", tags=["health"], responses=openapi.refusals(503))
    def check_ready() -> dict[str, str]:
        """Answer if the store takes writes."""
        operations.registry.store.check_writable()
        return {"status": "ok"}

    @app.get(
        "/metrics",
        tags=["health"],
        dependencies=[openapi.TOKEN],
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}, **openapi.refusals(401, 403)},
    )
    def get_metrics() -> Response:
        """Give the metrics to Prometheus, also while the store is down."""
        return Response(metrics.scrape(), media_type="text/plain; version=0.0.4")

    return app


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, errors.ServerError)
    return ErrorResponse(error)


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
