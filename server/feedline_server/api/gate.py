"""What an HTTP request must pass before any route sees it."""

import asyncio
import json
import re
import socket
from collections.abc import Callable, Collection, Coroutine
from ipaddress import ip_address
from typing import Any

from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from feedline_server import limits
from feedline_server.api.auth import Tokens
from feedline_server.api.problems import ErrorResponse
from feedline_server.errors import Denied, Invalid, RequestError, TooLarge
from feedline_server.spec.base import parse

_PUBLIC = re.compile(r"/(|healthz|readyz|docs|openapi\.json|static/.*)")
"""What tells nothing of any job."""
_PRIVATE_NAMES = (".localhost", ".local", ".internal", ".svc")


class Gate:
    """Checks the token or, if the server has none, the origin; then the body's size and depth."""

    def __init__(self, app: ASGIApp, tokens: Tokens, hosts: Collection[str]) -> None:
        self._app, self._tokens = app, tokens
        self._hosts = {host.lower() for host in (*hosts, socket.gethostname())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_sender(request.method, scope["path"], request.headers)
            unread = [await _body(request)]
        except RequestError as error:
            return await ErrorResponse(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def again() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        return await self._app(scope, again, send)

    def _check_sender(self, method: str, path: str, headers: Headers) -> None:
        reads = method in ("GET", "HEAD")
        if reads and _PUBLIC.fullmatch(path):
            return
        if self._tokens.are_set:
            self._tokens.check(headers.get("authorization"), changes=not reads)
            return
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        refusal = "A page from another origin may not use a server that has no token."
        if headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise Denied(refusal)
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise Denied(
                f"{refusal} The Origin header is {origin[:200]!r}, but the Host header is "
                f"{host[:200]!r}. If a proxy is in front, have it pass Host on unchanged (in "
                "nginx: `proxy_set_header Host $http_host;`), or set FEEDLINE_TOKEN."
            )
        # A page can also point its own name at this server, and so seem to be of its origin.
        if not self._is_own(name := re.sub(r":\d*$", "", host).strip("[]")):
            raise Denied(
                f"A server that has no token does not answer to the name {name[:200]!r}. "
                "Set FEEDLINE_TOKEN, or start it with --allow-host and that name."
            )

    def _is_own(self, name: str) -> bool:
        """Tell whether no stranger can have registered a name."""
        try:
            ip_address(name)
        except ValueError:
            return "." not in name or name.endswith(_PRIVATE_NAMES) or name in self._hosts
        return True


async def _body(request: Request) -> bytes:
    is_export = re.fullmatch(r"/v1/jobs/[^/]+/restore", request.scope["path"])
    limit, body = limits.MAX_EXPORT if is_export else limits.MAX_REQUEST, bytearray()
    error = TooLarge(f"The request is over the limit of {limit >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise error
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise error
    if whole := bytes(body):
        await asyncio.to_thread(limits.check_json, whole, limit if is_export else limits.MAX_VALUES)
    return whole


class ThreadedRoute(APIRoute):
    """A route whose body is validated on a thread. FastAPI would do it on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        model: Any = self.body_field.field_info.annotation

        def validated(body: bytes) -> Any:
            given = json.loads(body)
            return parse(model, given) if isinstance(given, dict) else None

        class ValidatedRequest(Request):
            async def json(self) -> Any:
                return await asyncio.to_thread(validated, await self.body())

        async def handler(request: Request) -> Response:
            try:
                return await handle(ValidatedRequest(request.scope, request.receive))
            except HTTPException as error:  # FastAPI wraps whatever reading the body raises.
                raise error.__cause__ if isinstance(error.__cause__, Invalid) else error from None

        return handler
