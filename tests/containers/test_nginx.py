"""Two replicas behind a real nginx, with the lines that the manual gives."""

import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from feedline import Control, Loader
from feedline._rpc import rebalancing
from tests.api.test_monitoring import scrape
from tests.dashboard.conftest import browser, chromium  # noqa: F401
from tests.dashboard.page import Page
from tests.support import free_port, wait_until
from tests.support.programs import require
from tests.support.redis_server import RedisServer
from tests.support.servers import replay, take
from tests.support.service import Service, together

MANUAL = (Path(__file__).parents[2] / "docs/proxy.md").read_text()
LINES = "".join(re.findall(r"^```nginx\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE))
ALONE = {"rank": 0, "world_size": 1, "format": "numpy"}


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(folder, replicas, lines=LINES):
    """Runs the lines with nothing changed but their addresses, as one process on loopback."""
    http, grpc = free_port(), free_port()
    lines = lines.replace("listen 80", f"listen 127.0.0.1:{http}")
    lines = lines.replace("listen 7470", f"listen 127.0.0.1:{grpc}")
    for number, replica in enumerate(replicas, 1):
        lines = lines.replace(f"10.0.0.{number}:7470", replica.address)
        lines = lines.replace(f"10.0.0.{number}:7471", f"127.0.0.1:{replica.http_port}")
    assert "10.0.0." not in lines
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log error.log info; events {}\n"
        f"http {{ access_log off; {paths}\n{lines}}}"
    )
    command = [require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: listens(http) and listens(grpc), "nginx to listen")
            yield SimpleNamespace(
                url=f"http://127.0.0.1:{http}/feedline",
                address=f"127.0.0.1:{grpc}",
                log=folder / "error.log",
            )
        finally:
            process.kill()


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """They have no token, and so check where a browser's request comes from."""
    folder = tmp_path_factory.mktemp("replicas")
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        shared = folder, "--store", redis.url, "--cache", folder / "cache"
        with Service(*shared) as first, Service(*shared) as second:
            yield first, second


@pytest.fixture
def proxy(tmp_path, replicas):
    with nginx(tmp_path, replicas) as proxy:
        yield proxy


@pytest.fixture
def job(replicas):
    return replicas[0].job()


def readers(replicas):
    return [scrape(replica)("feedline_readers")[0] for replica in replicas]


def asked_only_under(browser, url):  # noqa: F811
    asked = browser.execute_script("return performance.getEntriesByType('resource').map(e=>e.name)")
    return {each.startswith(f"{url}/") for each in asked} == {True}


def test_the_dashboard_shows_a_job_and_changes_it(browser, proxy, replicas, job):  # noqa: F811
    page = Page(browser, proxy, job, token=None)
    page.sees("#state", "ready")
    page.find("#open-reweight").click()
    page.sees("#reweight", "weights at step")
    page.find("#reweight [aria-label='Weight of a']").send_keys("7\n")
    page.sees("#notice", "#1 takes effect at step 0")
    assert asked_only_under(browser, proxy.url)


def test_the_docs_page_loads_and_tries_out_a_write(browser, proxy, replicas, job):  # noqa: F811
    def find(selector):
        return wait_until(lambda: browser.find_elements("css selector", selector), selector)[0]

    browser.get(f"{proxy.url}/docs")
    find(".opblock-delete [data-path='/v1/jobs/{job}']").click()
    find(".try-out__btn").click()
    find("[data-param-name=job] input").clear()
    find("[data-param-name=job] input").send_keys(job)
    wait_until(lambda: find(".execute").click() or job in find(".request-url").text, "the request")
    assert find(".live-responses-table tbody .response-col_status").text.startswith("20")
    assert replicas[0].rest("GET", f"/v1/jobs/{job}").status_code == 404
    assert asked_only_under(browser, proxy.url)


@pytest.mark.parametrize("path", ["", "/docs/", "/v1/jobs/"])
def test_a_slash_too_many_or_too_few_stays_under_the_prefix(proxy, path):
    answer = httpx.get(proxy.url + path, follow_redirects=True)
    assert answer.status_code == 200
    assert str(answer.url).startswith(f"{proxy.url}/")


def test_the_command_line_reads_and_a_large_write_arrives(proxy, replicas, job):
    (shown,) = re.findall(r"^feedline (.*)", MANUAL, re.MULTILINE)
    arguments = shlex.split(shown.replace("http://HOST/feedline", proxy.url))
    command = [sys.executable, "-m", "feedline_server", *arguments]
    assert job in subprocess.check_output(command, text=True)
    assert Control(proxy.url).status(job)["state"] == "ready"
    answer = httpx.post(
        f"{proxy.url}/v1/jobs/{job}/changes",
        content='{"weights": {"a": 3, "b": 1}}' + " " * (2 << 20),
        headers={"Content-Type": "application/json"},
    )
    assert answer.json()["shares"] == {"a": 0.75, "b": 0.25}


def test_without_the_host_line_a_refusal_gives_that_line(tmp_path, replicas, job):
    (line,) = re.findall(r"proxy_set_header Host .*?;", LINES)
    with nginx(tmp_path, replicas, LINES.replace(line, "")) as proxy:
        origin = {"Origin": proxy.url.removesuffix("/feedline"), "Sec-Fetch-Site": "same-origin"}
        answer = httpx.delete(f"{proxy.url}/v1/jobs/{job}", headers=origin)
    assert answer.status_code == 403
    assert "the Host header is 'feedline_http'" in answer.json()["detail"]
    assert line in answer.json()["detail"]


def test_an_idle_stream_outlasts_the_read_timeout_and_one_from_a_hung_replica_does_not(
    proxy, replicas, job
):
    with Loader(proxy.address, job, **ALONE) as idle:
        batches = take(idle, 5)
        with pytest.raises(AssertionError, match="in vain"):
            wait_until(lambda: "timed out" in proxy.log.read_text(), "a timeout", timeout=12)
        hung = replicas[readers(replicas).index(1)]
        hung.pause()
        try:
            batches += take(idle, 300)
        finally:
            hung.resume()
    assert "upstream timed out" in proxy.log.read_text()
    assert batches == replay(proxy.address, job, 305)


def test_a_new_stream_to_a_hung_replica_is_given_up(tmp_path, replicas, job):
    with nginx(tmp_path, replicas, LINES.replace("random;", "")) as proxy:  # The first comes first.
        replicas[0].pause()
        try:
            with Loader(proxy.address, job, timeout=60, **ALONE) as loader:
                batches = take(loader, 5)
        finally:
            replicas[0].resume()
        assert batches == replay(proxy.address, job, 5)


def test_readers_spread_through_it_to_a_replica_that_comes_back(
    proxy, replicas, job, monkeypatch, caplog
):
    monkeypatch.setattr(rebalancing, "MEAN_INTERVAL", 0.5)
    replicas[1].kill()
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(Loader(proxy.address, job, **ALONE | {"rank": n, "world_size": 4}))
            for n in range(4)
        ]
        batches = together(ranks, 3)
        replicas[1].start()

        def are_even():
            batches.extend(together(ranks, 1))
            return readers(replicas) == [2, 2]

        wait_until(are_even, "the readers to spread", timeout=90)
    assert batches == replay(proxy.address, job, len(batches))
    assert [record.message for record in caplog.records if record.name == "feedline"] == []
