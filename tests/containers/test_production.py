"""docs/production.md, followed from top to bottom."""

import time

import httpx
import pytest

from tests.containers.stack import NO_DNS, docker, inspect, shell_blocks
from tests.support import wait_until

_PROMETHEUS = """
FROM python:3.12-slim
RUN apt-get update -qq && apt-get install -qq -y --no-install-recommends prometheus \
    && install -d -o nobody /prometheus
USER nobody
ENTRYPOINT ["prometheus"]
"""


@pytest.fixture
def prometheus_image():
    """Debian's Prometheus, so that this needs no image beyond the stack's own."""
    docker("build", "--tag=feedline-test-prometheus", "-", input=_PROMETHEUS)
    return "feedline-test-prometheus"


def test_the_page_gives_a_guarded_stack_with_dask_and_prometheus(stack, prometheus_image):
    secrets, start, profiles = shell_blocks("production.md")
    del stack.variables["DATA_DIR"], stack.variables["JOBS"]
    stack.variables["PROMETHEUS_IMAGE"] = prometheus_image
    stack.networks["dask"] = {"internal": True}
    stack.services |= {name: {"dns": NO_DNS} for name in ("scheduler", "worker", "prometheus")}
    # Trainers on another network find the replicas under the host's name.
    stack.networks["elsewhere"] = {"internal": True}
    names = {"default": None, "elsewhere": {"aliases": ["feedline.example.com"]}}
    stack.services["replica-ports"]["networks"] = names
    stack.variables |= {"FEEDLINE_TOKEN": "left-in-the-shell", "REDIS_PASSWORD": "likewise"}
    start = start.replace("production.yaml", "production.yaml:compose.override.yaml")
    start = start.replace("/path/to/data", str(stack.data)).replace("0.0.0.0", "127.0.0.1")
    stack.shell(secrets + start)
    servers = [stack.container("server"), *stack.containers("replica")]
    assert len(servers) == 3
    folder = stack.folder / "docker/secrets"
    for name in ("token", "reader_token", "redis_password"):
        secret = (folder / name).read_text().strip()
        assert secret not in docker("inspect", *servers, stack.container("redis"))
        assert secret not in stack.compose("logs")
    assert "NOAUTH" in stack.compose("exec -T redis redis-cli ping")

    tls = [f"--volume={folder}/ca.crt:/ca.crt:ro", "--env=FEEDLINE_TLS=/ca.crt"]
    token = [f"--volume={folder}/reader_token:/token:ro", "--env=FEEDLINE_READER_TOKEN_FILE=/token"]
    stranger = stack.rank(options=tls)
    assert docker("wait", stranger.container) == "1"
    assert "needs a token" in stranger.errors()
    near, far = ("--world-size=2", "--rank=0"), ("--world-size=2", "--rank=1")
    ranks = [
        stack.rank(*near, options=[*tls, *token]),
        stack.rank(
            *far, "--address=feedline.example.com:7470", options=[*tls, *token], network="elsewhere"
        ),
    ]
    ranks[0].train_past(10)

    stack.shell(profiles)
    assert {inspect(each)["State"]["Health"]["Status"] for each in stack.containers("worker")} == {
        "healthy"
    }
    (stack.data / "more.jsonl").write_text(
        (stack.data / "code.jsonl").read_text() + '{"text": "new"}\n'
    )
    stack.compose("stop worker")
    stack.feedline("add sample more more.jsonl weight=1 --no-wait", "replica")
    wait_until(lambda: "Dask" in stack.compose("logs server replica"), "a wait for workers", 60)
    stack.compose("start worker")
    step = wait_until(lambda: _step_of_the_change(stack), "the change", 120)
    ranks[0].train_past(step + 20)

    prometheus = f"http://{stack.address(stack.container('prometheus'))}:9090/api/v1"
    wait_until(lambda: _scraped(prometheus) == 3, "all servers in Prometheus", 120)
    assert httpx.get(f"{prometheus}/rules", trust_env=False).json()["data"]["groups"]

    stack.compose("restart")
    for rank in ranks:
        rank.train_past(rank.step() + 100)
    running = stack.compose("ps --quiet").split()
    stack.compose("stop --timeout 5")
    states = {found["Name"]: found["State"]["ExitCode"] for found in map(inspect, running)}
    assert [name for name, code in states.items() if code] == []
    added = {
        "step": step,
        "sources": {"more": {"path": str(stack.data / "more.jsonl"), "weight": 1}},
    }
    stack.check_replay(ranks, [added])


def _step_of_the_change(stack):
    [change] = stack.feedline("history sample")
    assert change["state"] != "failed", change
    return change["step"]


def _scraped(prometheus):
    time.sleep(0.5)
    targets = httpx.get(f"{prometheus}/targets", trust_env=False).json()["data"]["activeTargets"]
    return sum(target["health"] == "up" for target in targets)
