"""The compose stack's own commands and scripts, run as processes."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import trustme

from feedline_server import embedded
from tests.docker.files import ROOT
from tests.docker.stand_in import is_running, kill
from tests.support import free_port
from tests.support.programs import require


@pytest.fixture
def host(tmp_path):
    """The environment of a shell in which `docker` is the stand-in."""
    require("redis-server")
    ports = {name: {7470: free_port(), 7471: free_port()} for name in ("server", "replica")}
    (tmp_path / "ports.json").write_text(json.dumps(ports | {"redis": {6379: free_port()}}))
    docker = tmp_path / "docker"
    docker.write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tests.docker.stand_in "$@"\n'
    )
    docker.chmod(0o755)
    yield {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "STAND_IN_FOLDER": str(tmp_path)}
    for pid in tmp_path.glob("*/*/pid"):
        kill(pid.parent)


def run(*command, **options):
    return subprocess.run(command, check=False, cwd=ROOT, capture_output=True, text=True, **options)


def health(url):
    port = {"FEEDLINE_HTTP_PORT": url.rpartition(":")[2]}
    return run(sys.executable, "docker/healthcheck.py", env=port)


@pytest.mark.timeout(400)
def test_the_smoke_test_passes_and_leaves_nothing(host, tmp_path):
    smoke = run("docker/smoke.sh", env=host)
    assert smoke.returncode == 0, smoke.stdout + smoke.stderr
    assert "Identical: every row" in smoke.stdout
    (project,) = (path for path in tmp_path.iterdir() if path.is_dir())
    assert project.name.startswith("feedline-smoke-")
    assert not (project / "volumes").exists()
    assert [path.name for path in project.iterdir() if is_running(path)] == []


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ([], "did not reach the change"),
        ([0, 1, 3], "left out step 2"),
        ([0, 1], "differs from what was trained on at step 0"),
    ],
)
def test_the_replay_refuses_a_wrong_record(tmp_path, steps, complaint):
    job = tmp_path / "job.yaml"
    job.write_text((ROOT / "docker/sample.yaml").read_text())
    for source in ("code", "prose"):
        (tmp_path / f"{source}.jsonl").write_text(json.dumps({"text": source * 200}))
    record = "".join(json.dumps({"step": step, "rows": ["0" * 64] * 16}) + "\n" for step in steps)
    change = json.dumps({"step": 1, "weights": {"code": 1, "prose": 4}})
    replay = run(sys.executable, "docker/replay.py", job, change, input=record)
    assert replay.returncode == 1
    assert complaint in replay.stderr


def test_the_health_check_works_with_tls_and_a_token(tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("servers").private_key_and_cert_chain_pem.write_to_path(pem)
    with embedded(store=None, cache=tmp_path, tls_cert=pem, tls_key=pem, token="secret") as server:
        assert health(server.url).returncode == 0


def test_the_health_check_fails_without_the_store_or_the_server(tmp_path, redis_server):
    with embedded(store=redis_server.url, cache=tmp_path) as server:
        assert health(server.url).returncode == 0
        redis_server.kill()
        assert health(server.url).returncode == 1
        redis_server.start()
    assert "No answer" in health(f":{free_port()}").stderr
