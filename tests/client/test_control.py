"""Control against a real server, and against one that loses its answers."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from feedline import (
    ConflictError,
    Control,
    FeedlineError,
    InvalidError,
    NotFoundError,
    UnavailableError,
)
from tests.support import free_port


@contextmanager
def faulty(act):
    """The URL of a server that gives each request to `act`, and answers only if that does."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            act(self, self.rfile.read(int(self.headers["Content-Length"])))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_any_source_name_stays_a_name(service):
    control, job = Control(service.url), service.job()
    for name in ("x/y", "..", "a?b", "a#b", "%2F"):
        change = control.put_source(job, name, {"path": service.rows("a", 40), "weight": 1})
        assert name in control.wait(job, change["id"])["shares"]
        assert control.remove_source(job, name)["shares"].keys() == {"a", "b"}


def test_refusals_have_their_classes(service):
    control, job = Control(service.url), service.job()
    control.rewind(job, 5)
    with pytest.raises(ConflictError) as refusal:
        control.update_weights(job, {"a": 2}, step=1)
    assert refusal.value.earliest_step == 5
    with pytest.raises(InvalidError, match="none is given"):
        control.set_weights(job, {"a": 2})
    for name in ("", "..", f"{job}/changes", f"{job}?x", f"{job}#x"):
        with pytest.raises(NotFoundError):
            control.status(name)


def test_a_change_whose_answer_is_lost_is_made_once(service):
    job = service.job()

    def forward(request, body):
        key = {"Idempotency-Key": request.headers["Idempotency-Key"]}
        headers = key | {"Content-Type": "application/json"}
        service.rest("POST", request.path, content=body, headers=headers).raise_for_status()

    with faulty(forward) as url:
        assert Control(f"{url},{service.url}").change(job, skip_steps=1)["id"] == 1
    assert len(Control(service.url).changes(job)) == 1


def test_an_unsafe_request_fails_over_only_if_it_was_never_sent(service):
    job = service.job()
    with faulty(lambda *_: None) as url, pytest.raises(UnavailableError, match="may have been"):
        Control(f"{url},{service.url}").rewind(job, 3)
    assert service.status(job)["cursor"] == 0
    assert Control(f"127.0.0.1:{free_port()},{service.url}").rewind(job, 3)["cursor"] == 3


def test_no_redirect_is_followed_and_no_proxy_used(service, monkeypatch):
    def redirect(request, _):
        request.send_response(303)
        request.send_header("Location", f"{service.url}/healthz")
        request.end_headers()

    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert Control(service.url).ready()
    with faulty(redirect) as url, pytest.raises(FeedlineError, match="HTTP 303"):
        Control(url).rewind("job", 0)
