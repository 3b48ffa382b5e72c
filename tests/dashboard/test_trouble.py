"""Trouble shows at the top and clears again. Two replicas serve here, with Redis and TLS."""

import os

import pytest
import trustme

from feedline import FeedlineError
from tests.dashboard.conftest import Guarded
from tests.dashboard.page import Page
from tests.support.redis_server import RedisServer
from tests.support.servers import take


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """The first has TLS, and the browser looks at it. Trainers read from the second."""
    folder = tmp_path_factory.mktemp("replicas")
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := folder / "server.pem"
    )
    env = os.environ | {"FEEDLINE_TOKEN": "full", "FEEDLINE_READER_TOKEN": "reader"}
    with RedisServer(folder / "redis") as redis:
        secure = Guarded(folder, "--store", redis.url, "--tls-cert", pem, "--tls-key", pem, env=env)
        secure.url = secure.url.replace("http:", "https:")
        with secure, Guarded(folder, "--store", redis.url, env=env) as plain:
            yield secure, plain


def test_the_empty_page_gives_a_command_for_this_server(browser, replicas):
    secure, _ = replicas
    for status in secure.rest("GET", "/v1/jobs").json():
        secure.rest("DELETE", f"/v1/jobs/{status['name']}")
    Page(browser, secure, "").sees("#empty", f"feedline submit job.yaml --url {secure.url}")


def test_a_bad_streamed_record_on_another_replica_shows_until_it_is_mended(browser, replicas):
    secure, plain = replicas
    files = [plain.records([{"id": f"w{n}"}] * 8) for n in range(8)]
    (plain.folder / files[6]).write_text('{"id": "w"}\n{"id":\n')
    job = plain.job(sources={"w": {"path": files, "streaming": True}}, shuffle=False)
    page = Page(browser, secure, job)
    page.sees("#state", "ready")
    with pytest.raises(FeedlineError), plain.loader(job, token="full") as loader:
        take(loader, 8)
    page.refresh()
    page.sees("#failure", files[6])
    page.sees("#state", "failed")
    assert plain.rest("PUT", f"/v1/jobs/{job}/sources/w", {"path": files[0]}).is_success
    page.sees("#state", "ready")
    page.loses("#failure")


def test_a_change_that_another_made_and_that_failed_shows_until_dismissed(browser, replicas):
    secure, plain = replicas
    job = plain.job()
    (broken := plain.folder / "broken.jsonl").write_text('{"id": "a"}\n{"id":\n')
    plain.rest("PUT", f"/v1/jobs/{job}/sources/a", {"path": str(broken)})
    page = Page(browser, secure, job)
    page.sees("#failed-change", "broken.jsonl")
    page.find("#failed-change button").click()
    browser.refresh()
    page.sees("#log", "broken.jsonl")
    assert not page.find("#failed-change").is_displayed()


def test_a_frozen_server_shows_even_on_a_scrolled_page(browser, replicas):
    secure, _ = replicas
    page = Page(browser, secure, secure.job())
    page.sees("#state", "ready")
    browser.execute_script("document.body.style.height = '9000px'; scrollTo(0, 300)")
    secure.pause()
    try:
        page.refresh()
        page.sees("#trouble", "The server does not answer. What is shown is from")
        page.sees("#state", "unknown")
        assert browser.execute_script("return trouble.getBoundingClientRect().top") >= 0
    finally:
        secure.resume()
    page.loses("#trouble")
    page.sees("#state", "ready")
