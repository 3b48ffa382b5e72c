"""Running jobs from Python: the REST API, with plain dicts."""

import json
import ssl
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, quote, urlencode, urlsplit

from feedline._credentials import PinnedUrl, Tls, authorization, trusted
from feedline._wire import to_json
from feedline.errors import (
    AccessError,
    ConflictError,
    FeedlineError,
    InvalidError,
    NotFoundError,
    UnavailableError,
)

Json = dict[str, Any]

_ERRORS: dict[int, type[FeedlineError]] = {
    **dict.fromkeys((400, 413, 422), InvalidError),
    **dict.fromkeys((401, 403), AccessError),
    404: NotFoundError,
    409: ConflictError,
    **dict.fromkeys((502, 503, 504), UnavailableError),
}
_CONNECT_SECONDS = 3.0
_PAUSE_SECONDS = 0.1


class Control:
    """Makes, changes and inspects jobs. `url` may list several replicas, with commas.

    A request whose answer is lost may have been carried out. So each change bears an idempotency
    key, and a request that cannot safely be repeated is tried again only if it was never sent.
    Trying ends after `timeout` seconds. It uses no proxy and follows no redirect. `token` and
    `tls` are as for a Loader.
    """

    def __init__(
        self,
        url: str = "127.0.0.1:7471",
        *,
        token: str | None = None,
        tls: Tls = None,
        timeout: float = 30,
    ) -> None:
        if not 0 < timeout < float("inf"):
            raise InvalidError(f"timeout must be a positive number of seconds, not {timeout}.")
        self._headers = {"Content-Type": "application/json", **authorization(token)}
        self._trusted = url if isinstance(url, PinnedUrl) else trusted(tls)
        scheme = "https" if self._trusted else "http"
        self._replicas = [_parse_url(part.strip(), scheme) for part in url.split(",")]
        if tls and any(replica.scheme == "http" for replica in self._replicas):
            raise InvalidError(f"With tls, the URL must begin with https://, and it is {url!r}.")
        self._timeout = timeout
        self._current = 0

    def submit(self, spec: Mapping[str, Any]) -> Json:
        """Create a job, which is prepared in the background. The same spec again is harmless."""
        return self._ask("POST", "/v1/jobs", spec, repeatable=True)

    def jobs(self) -> list[Json]:
        """Return the status of every job."""
        return list(self._call("GET", "/v1/jobs"))

    def status(self, job: str) -> Json:
        """Return a job's status, as of its cursor."""
        return self._ask("GET", _route(job))

    def delete(self, job: str) -> None:
        """Delete a job. Its data stays in the cache."""
        self._call("DELETE", _route(job))

    def change(self, job: str, *, key: str | None = None, **parts: Any) -> Json:
        """Change `weights`, `sources`, `steps` and so on together, at `step` or the horizon.

        Give a `key` of your own to make the call safe to repeat from another process.
        """
        return self._change("POST", _route(job, "changes"), parts, key)

    def dry_run(self, job: str, *, partial: bool = False, **parts: Any) -> Json:
        """Return what `change` would, warnings and all, once any new data has been prepared.

        Nothing is changed. With `partial`, sources that `weights` leaves out keep theirs.
        """
        route = _route(job, "dry-run") + ("?partial=true" if partial else "")
        while (tried := self._ask("POST", route, parts, repeatable=True))["state"] == "preparing":
            time.sleep(_PAUSE_SECONDS)
        return tried

    def set_weights(
        self, job: str, weights: Mapping[str, float], *, key: str | None = None, **options: Any
    ) -> Json:
        """Set the weight of every source. The options are `step`, `ramp_steps` and `note`."""
        return self._change("PUT", _route(job, "mixture"), {"weights": weights, **options}, key)

    def update_weights(
        self, job: str, weights: Mapping[str, float], *, key: str | None = None, **options: Any
    ) -> Json:
        """Set some weights and keep the others. The options are those of `set_weights`."""
        return self._change("PATCH", _route(job, "mixture"), {"weights": weights, **options}, key)

    def put_source(self, job: str, name: str, spec: Mapping[str, Any], **options: Any) -> Json:
        """Add a source, which needs a weight, or swap its data. The options are `change`'s."""
        # The name goes in the body, where no gateway can take ".." or "/" for part of a route.
        return self.change(job, sources={name: spec}, **options)

    def remove_source(self, job: str, name: str, **options: Any) -> Json:
        """Remove a source. The options are `change`'s."""
        return self.change(job, sources={name: None}, **options)

    def append(self, job: str, source: str, path: str | Sequence[str], **options: Any) -> Json:
        """Add to a source those of some files that it lacks. The options are `change`'s."""
        return self.change(job, append={source: path}, **options)

    def exclude(
        self, job: str, source: str, records: Iterable[Mapping[str, Any]], **options: Any
    ) -> Json:
        """Never serve some records again. Each has a `file` and a `row`, as in `inspect`."""
        places = [{key: each[key] for key in ("file", "row") if key in each} for each in records]
        return self.change(job, exclude={source: places}, **options)

    def changes(self, job: str) -> list[Json]:
        """Return the changes by step, then those that are being prepared or have failed."""
        return list(self._call("GET", _route(job, "changes")))

    def get_change(self, job: str, change: int) -> Json:
        """Return a change by its id."""
        return self._ask("GET", _route(job, "changes", change))

    def cancel(self, job: str, change: int) -> Json:
        """Cancel a change that is being prepared, or is at or past the horizon."""
        return self._ask("DELETE", _route(job, "changes", change))

    def inspect(
        self, job: str, step: int, *, full: bool = False, offset: int = 0, limit: int | None = None
    ) -> Json:
        """Return what is in a step's rows from `offset` on; with `full`, each record's text."""
        given = {"full": "true" if full else None, "offset": offset or None, "limit": limit}
        query = urlencode({key: value for key, value in given.items() if value is not None})
        return self._ask("GET", _route(job, "steps", step) + (f"?{query}" if query else ""))

    def find(self, job: str, source: str, file: str, row: int) -> Json:
        """Return where a record has been served below the cursor, and where it comes next."""
        query = urlencode({"source": source, "file": file, "row": row}, errors="replace")
        return self._ask("GET", f"{_route(job, 'find')}?{query}")

    def rewind(self, job: str, step: int, *, drop_changes: bool = False) -> Json:
        """Move the cursor and the horizon, while nothing trains on the job."""
        body = {"step": step, "drop_changes": drop_changes}
        return self._ask("POST", _route(job, "rewind"), body)

    def fork(
        self, job: str, name: str, step: int | None = None, *, keep_later: bool = False
    ) -> Json:
        """Make a job that is equal below a step (by default the cursor), and starts there."""
        body = {"name": name, "step": step} | ({"keep_later": True} if keep_later else {})
        return self._ask("POST", _route(job, "fork"), body)

    def export(self, job: str) -> Json:
        """Return a job's whole record."""
        return self._ask("GET", _route(job, "export"))

    def restore(
        self, export: Mapping[str, Any], name: str | None = None, *, replace: bool = False
    ) -> Json:
        """Put an exported record into the store, under its own name or another."""
        if name is None and not isinstance(name := export.get("name"), str):
            raise InvalidError("The export names no job. Pass what export() returned, unchanged.")
        query = "?replace=true" if replace else ""
        return self._ask("POST", _route(name, "restore") + query, export)

    def alive(self) -> bool:
        """Tell whether a server answers within the timeout."""
        return self._probe("/healthz")

    def ready(self) -> bool:
        """Tell whether a server reaches its store within the timeout."""
        return self._probe("/readyz")

    def wait(
        self,
        job: str,
        change: int | None = None,
        *,
        timeout: float | None = None,
        progress: Callable[[Json], None] | None = None,
    ) -> Json:
        """Return a job's status, or one of its changes, once it is not `preparing`.

        Its `state` may be `failed`. Meanwhile `progress` is given the status's `preparing`.
        """
        started = time.monotonic()
        while True:
            found = self.status(job) if change is None else self.get_change(job, change)
            if found["state"] != "preparing":
                return found
            if timeout is not None and time.monotonic() - started >= timeout:
                raise UnavailableError(f"The job {job!r} is still preparing after {timeout:g} s.")
            if progress:
                progress((found if change is None else self.status(job))["preparing"])
            time.sleep(_PAUSE_SECONDS)

    def _probe(self, route: str) -> bool:
        try:
            self._call("GET", route)
        except UnavailableError:
            return False
        return True

    def _change(self, method: str, route: str, body: Json, key: str | None) -> Json:
        headers = {"Idempotency-Key": quote(key or uuid.uuid4().hex, safe="/:=+@ ")}
        return self._ask(method, route, body, headers=headers, repeatable=True)

    def _ask(self, method: str, route: str, body: Any = None, **options: Any) -> Json:
        return dict(self._call(method, route, body, **options))

    def _call(
        self,
        method: str,
        route: str,
        body: Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        repeatable: bool = False,
    ) -> Any:
        data = None if body is None else to_json(body).encode()
        headers = {**self._headers, **(headers or {})}
        repeatable = repeatable or method == "GET"
        deadline, count = time.monotonic() + self._timeout, len(self._replicas)
        # A replica that hangs must leave the others time to answer.
        share = self._timeout / count
        attempt = 0
        while True:
            attempt += 1
            replica, sent = self._replicas[self._current], False
            time_left = max(deadline - time.monotonic(), _PAUSE_SECONDS)
            try:
                with closing(
                    _connect(replica, self._trusted, min(time_left, share, _CONNECT_SECONDS))
                ) as connection:
                    connection.sock.settimeout(min(time_left, share) if repeatable else time_left)
                    sent = True
                    connection.request(method, replica.path.rstrip("/") + route, data, headers)
                    with connection.getresponse() as answer:
                        return _decode(replica, answer.status, answer.read())
            except ssl.SSLCertVerificationError as error:
                raise AccessError(
                    f"The certificate of {replica.geturl()} is not trusted "
                    f"({error.verify_message.rstrip('.')}). Give its authority's as tls= or "
                    "FEEDLINE_TLS, and use a host name that it was issued for."
                ) from None
            except (OSError, HTTPException, UnavailableError) as error:
                self._current = (self._current + 1) % count
                unsure = sent and not repeatable
                if unsure or (attempt >= count and time.monotonic() >= deadline):
                    raise _unavailable(replica, error, unsure=unsure) from None
            if attempt % count == 0:
                time.sleep(_PAUSE_SECONDS)


def _parse_url(url: str, scheme: str) -> SplitResult:
    try:
        parts = urlsplit(url if "://" in url else f"{scheme}://{url}")
        is_bare = url.isascii() and not set(url) & set(" @?#")
        if is_bare and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InvalidError(f"{url!r} is not a server's URL. Give one such as http://127.0.0.1:7471.")


def _route(job: str, *rest: object) -> str:
    # Servers decode a path before they route it, so quoting would not keep these as one part.
    parts = [str(part) for part in (job, *rest)]
    for part in parts:
        if "/" in part or not part.strip("."):
            raise NotFoundError(f"{part!r} cannot name a job, a change or a step.")
    return "/".join(["/v1/jobs", *(quote(part, safe="", errors="replace") for part in parts)])


def _connect(replica: SplitResult, roots: bool | str, timeout: float) -> HTTPConnection:
    connection = HTTPConnection(replica.netloc, timeout=timeout)
    if replica.scheme == "https":
        connection = HTTPSConnection(replica.netloc, timeout=timeout, context=_context(roots))
    try:
        connection.connect()
    except OSError:
        connection.close()
        raise
    sock: Any = connection.sock
    if isinstance(roots, PinnedUrl) and sock.getpeercert(binary_form=True) != roots.certificate:
        connection.close()
        raise AccessError(
            f"{roots} shows another certificate than {roots.file}. "
            "If that file is new, restart the server. For another server, give --url."
        )
    return connection


def _context(roots: bool | str) -> ssl.SSLContext:
    if not isinstance(roots, PinnedUrl):
        return ssl.create_default_context(cadata=roots if isinstance(roots, str) else None)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # `_connect` compares it.
    return context


def _decode(replica: SplitResult, status: int, content: bytes) -> Any:
    if status == 204:
        return None
    try:
        answer = json.loads(content)
    except ValueError:
        answer = None
    if status < 300 and isinstance(answer, dict | list):
        return answer
    problem = answer if isinstance(answer, dict) else {}
    fallback = f"{replica.geturl()} answered HTTP {status}. Check the URL and the server's log."
    error = _ERRORS.get(status, FeedlineError)(problem.get("detail", fallback))
    if isinstance(error, ConflictError):
        error.earliest_step = problem.get("earliest_step")
    raise error


def _unavailable(replica: SplitResult, error: Exception, *, unsure: bool) -> UnavailableError:
    message = str(error)
    if not isinstance(error, UnavailableError):
        cause = error if isinstance(error, OSError) else "its answer is not whole HTTP"
        message = (
            f"No answer from {replica.geturl()} ({cause}). "
            "Check that `feedline serve` runs, that this is its REST port, and that both sides or "
            "neither use TLS (FEEDLINE_TLS)."
        )
    if unsure:
        message += " The request may have been carried out: look at the job before repeating it."
    return UnavailableError(message)
