"""Tokens, TLS, and pages from other origins."""

import os
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

from feedline import AccessError, Control, FeedlineError, Loader
from feedline_server import embedded
from tests.support.servers import take, write_rows

FULL, READER = "full-secret", "reader-secret"
CHANGES = [
    ("POST", "/v1/jobs"),
    ("DELETE", "/v1/jobs/j"),
    *(("POST", f"/v1/jobs/j/{verb}") for verb in ("changes", "rewind", "fork", "restore")),
    *((method, "/v1/jobs/j/mixture") for method in ("PUT", "PATCH")),
    *((method, "/v1/jobs/j/sources/a") for method in ("PUT", "DELETE")),
    ("DELETE", "/v1/jobs/j/changes/1"),
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with both tokens and TLS, and its authority's certificate."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = {name: folder / f"{name}.pem" for name in ("ca", "tls_cert", "tls_key")}
    for blob, file in zip(
        (authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem),
        files.values(),
        strict=True,
    ):
        blob.write_to_path(file)
    job = {"name": "j", "batch_size": 2, "sources": {"a": {"path": write_rows(folder, "a", 9)}}}
    ca, tokens = files.pop("ca"), {"token": FULL, "reader_token": READER}
    with embedded(job, store=None, cache=folder / "cache", **tokens, **files) as server:
        yield server, ca


@pytest.fixture
def rest(guarded):
    server, ca = guarded
    with httpx.Client(base_url=server.url, verify=ssl.create_default_context(cafile=ca)) as client:
        yield client


def loader(guarded, **options):
    server, ca = guarded
    return Loader(server.address, "j", **{"format": "numpy", "tls": ca, "timeout": 3600} | options)


@pytest.mark.parametrize("token", [None, "wrong", FULL[:-1], FULL + "x"])
def test_a_missing_or_wrong_token_is_refused_on_both_ports_with_no_retry(guarded, token):
    server, ca = guarded
    for attempt in (next, len, Loader.state_dict, lambda each: each.change(weights={"a": 2})):
        with pytest.raises(AccessError, match="token"):
            attempt(loader(guarded, token=token))
    with pytest.raises(AccessError, match="token"):
        Control(server.url, token=token, tls=ca, timeout=3600).jobs()


def test_every_route_that_tells_of_a_job_needs_a_token(rest):
    paths = rest.get("/openapi.json").json()["paths"]
    closed = [(m, p) for p, methods in paths.items() for m in methods if not p.endswith("z")]
    assert len(closed) > 15
    for method, path in closed:
        answer = rest.request(method, path.format(job="j", step=0, id=1, name="a"))
        assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert rest.get("/healthz").is_success
    assert rest.get("/readyz").is_success
    assert rest.get("/static/%2e%2e/v1/jobs").status_code in (401, 404)


def test_the_reader_token_trains_and_reads_but_changes_nothing(guarded, rest, monkeypatch):
    monkeypatch.setenv("FEEDLINE_READER_TOKEN", READER)
    with loader(guarded) as reader:
        assert len(take(reader, 3)) == 3
        with pytest.raises(AccessError, match="reader token"):
            reader.change(weights={"a": 2})
    rest.headers["authorization"] = f"Bearer {READER}"
    assert {rest.request(method, path, json={}).status_code for method, path in CHANGES} == {403}
    assert rest.get("/v1/jobs/j").json()["cursor"] >= 3


def test_the_full_token_does_everything_also_from_the_environment(guarded):
    server, ca = guarded
    with loader(guarded, token=FULL) as trainer:
        assert trainer.change(weights={"a": 2})["state"] == "scheduled"
    settings = {"FEEDLINE_TOKEN": FULL, "FEEDLINE_TLS": str(ca), "FEEDLINE_URL": server.url}
    command = [sys.executable, "-m", "feedline_server", "weights", "j", "a=3"]
    assert "is scheduled" in subprocess.check_output(command, env=os.environ | settings, text=True)


def test_a_certificate_that_is_not_trusted_is_refused_with_no_retry(guarded):
    server, ca = guarded
    with pytest.raises(AccessError, match="certificate"):
        next(loader(guarded, token=FULL, tls=True))
    with pytest.raises(AccessError, match="certificate"):
        len(Loader(server.address.replace("127.0.0.1", "localhost"), "j", format="numpy", tls=ca))
    with pytest.raises(AccessError, match="certificate"):
        Control(server.url, token=FULL, timeout=3600).jobs()


def test_a_port_with_tls_serves_nothing_in_the_clear(guarded):
    with pytest.raises(FeedlineError, match=r"unavailable.*FEEDLINE_TLS"):
        next(loader(guarded, token=FULL, tls=False, timeout=0.5))
    with pytest.raises(FeedlineError, match=r"No answer.*FEEDLINE_TLS"):
        Control(guarded[0].url.replace("https", "http"), token=FULL, timeout=0.1).jobs()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "FEEDLINE_TOKEN"),
        ({"token": "same", "reader_token": "same"}, "must differ"),
        ({"token": "two words"}, "no space"),
        ({"tls_cert": __file__}, "both"),
        ({"tls_cert": __file__, "tls_key": __file__}, "PEM"),
    ],
)
def test_unsafe_settings_are_refused_at_the_start(tmp_path, options, message):
    with (
        pytest.raises(FeedlineError, match=message),
        embedded(store=None, cache=tmp_path, **options),
    ):
        pass


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"host": "evil.example:7471", "origin": "http://evil.example:7471"},
    ],
)
def test_a_page_on_another_origin_cannot_drive_a_server_without_a_token(service, headers):
    job = service.job()
    assert service.rest("DELETE", f"/v1/jobs/{job}", headers=headers).status_code == 403
    assert service.rest("GET", f"/v1/jobs/{job}", headers=headers).status_code == 403
    assert service.rest("DELETE", f"/v1/jobs/{job}", headers={"origin": service.url}).is_success


def test_a_public_name_is_answered_only_if_it_is_allowed(tmp_path):
    with embedded(store=None, cache=tmp_path, allow_host=["data.example"]) as server:
        names = "data.example", "server:7471", "[::1]:7471", "feedline.ns.svc", "other.example"
        answers = [httpx.get(f"{server.url}/v1/jobs", headers={"host": name}) for name in names]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 200, 403]
    assert "--allow-host" in answers[-1].text


def test_a_tokenizer_outside_the_data_roots_is_refused_at_once(service):
    spec = service.spec(mode="pack", seq_len=8, tokenizer="../tokenizer.json")
    answer = service.rest("POST", "/v1/jobs", spec)
    assert (answer.status_code, answer.json()["detail"][:10]) == (403, "tokenizer:")
    assert service.rest("GET", f"/v1/jobs/{spec['name']}").status_code == 404
