"""The dashboard's files, and the two routes that it polls."""

import time
from collections.abc import Callable
from pathlib import Path

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from feedline_server.api import openapi
from feedline_server.api.auth import Tokens
from feedline_server.errors import NotFound
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.status.mixture_chart import MixtureChart, SharesReport
from feedline_server.jobs.status.overview import Overview, overview

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Trusted Types make the browser refuse innerHTML, so a record's text cannot become markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def routes(registry: Registry, tokens: Tokens) -> APIRouter:
    """Return the page, its files and its data."""
    router, chart = (
        APIRouter(tags=["jobs"], dependencies=[openapi.TOKEN], responses=openapi.refusals()),
        MixtureChart(),
    )
    folder = Path(__file__).with_name("static")
    files = {file.name: file for file in folder.iterdir() if file.suffix in _TYPES}

    @router.get("/", include_in_schema=False)
    def get_page() -> Response:
        return get_file("index.html")

    @router.get("/static/{name}", include_in_schema=False)
    def get_file(name: str) -> Response:
        if (file := files.get(name)) is None:
            raise NotFound("The dashboard has no such file.")
        return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])

    @router.get("/v1/jobs/{job}/overview", response_model=Overview)
    def get_overview(job: str, request: Request) -> Response:
        """Show a job's status, at most 50 of its changes in words, and the names of all jobs."""
        read_only = not tokens.may_change(request.headers.get("authorization"))
        return _timed(lambda: overview(registry.get(job), registry.store.names(), read_only))

    @router.get("/v1/jobs/{job}/shares", response_model=SharesReport)
    def get_shares(job: str) -> Response:
        """Chart the target and delivered shares of the 8 largest sources, and of the others."""
        return _timed(lambda: chart.report(registry.get(job)))

    return router


def _timed(report: Callable[[], BaseModel]) -> Response:
    """Answer with the CPU time that it took, by which the page decides how soon to ask again."""
    started = time.thread_time()
    body = report().model_dump_json()
    timing = f"cpu;dur={(time.thread_time() - started) * 1000:.1f}"
    return Response(body, headers={"Server-Timing": timing}, media_type="application/json")
