"""What `feedline serve` writes to stderr."""

import json
import logging
import os
import subprocess
import sys
import threading
import warnings
from importlib.metadata import version

import pytest

from feedline_server.cli.logs import Format, Level, logging_as
from tests.support import wait_until
from tests.support.redis_server import RedisServer
from tests.support.servers import take, write_rows
from tests.support.service import Service

JOB = "name: job\nbatch_size: 4\nsources:\n  a: {path: a.jsonl, transform: 'noisy:same'}\n"
NOISY = """
import sys

def same(records):
    print("a worker's words", file=sys.stderr)
    return records
"""
log = logging.getLogger("feedline_server.test")


def objects(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_jobs_life_is_told_once_in_json_and_with_no_secret(tmp_path):
    write_rows(tmp_path, "a", 40)
    (tmp_path / "job.yaml").write_text(JOB)
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "bad.jsonl").write_text("{nope\n")
    env = os.environ | {"FEEDLINE_LOG_FORMAT": "json", "FEEDLINE_TOKEN": "s3cret-token"}
    headers = {"Authorization": "Bearer s3cret-token"}
    options = "--requirepass", "s3cret-word", "--appendfsync", "no"
    with RedisServer(tmp_path / "redis", *options) as redis:
        store = redis.url.replace("//", "//:s3cret-word@")
        arguments = "job.yaml", "--store", store, "--allow-import", "noisy", "--log-level", "DEBUG"
        with Service(tmp_path, *arguments, env=env | {"PYTHONPATH": str(tmp_path)}) as server:

            def rest(method, path, body=None, **more):
                return server.rest(method, f"/v1/jobs{path}", body, headers=headers | more)

            wait_until(lambda: rest("GET", "/job").json().get("state") == "ready", "the job")
            with server.ranks("job", 2, token="s3cret-token") as ranks:
                for rank in ranks:
                    take(rank, 1)
            for _ in range(2):
                change = {"weights": {"a": 2}, "step": 900}
                rest("POST", "/job/changes", change, **{"Idempotency-Key": "k"})
            rest("DELETE", "/job/changes/1")
            rest("PUT", "/job/sources/a", {"path": "bad.jsonl"})
            wait_until(lambda: "change_failed" in server.log.read_text(), "the change to fail")
            rest("DELETE", "/job")
            rest("POST", "", {"name": "bad", "batch_size": 1, "sources": {"a": {"path": "bad*"}}})
            wait_until(lambda: "job_failed" in server.log.read_text(), "the job to fail")
            server.process.terminate()
            assert server.process.wait(30) == 0
    text = server.log.read_text()
    lines = objects(text)
    assert [line["event"] for line in lines if "job" in line] == [
        *("job_created", "job_ready", "run_opened", "change_scheduled", "change_cancelled"),
        *("change_preparing", "change_failed", "job_deleted", "job_created", "job_failed"),
    ]
    assert next(line["step"] for line in lines if line.get("change") == 1) == 900
    assert any(line["level"] == "warning" and "appendfsync" in line["message"] for line in lines)
    assert "a worker's words" in [line["message"] for line in lines]
    assert "s3cret" not in text


def test_a_fatal_error_is_json_too(tmp_path):
    command = [sys.executable, "-m", "feedline_server", "serve", "gone.yaml", "--log-format=json"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    first, line = objects(run.stderr)
    assert (first["event"], first["version"]) == ("start", version("feedline"))
    assert (run.returncode, line["event"], "exception" in line) == (1, "fatal", False)
    assert "gone.yaml" in line["message"]


@pytest.mark.filterwarnings("always")
def test_warnings_failures_and_stray_writes_are_json(capfd):
    with logging_as(Format.json, Level.warning):
        log.info("too slight")
        warnings.warn("take care", stacklevel=1)
        thread = threading.Thread(target=int, args=["x"])
        thread.start()
        thread.join()
        os.write(2, b"from C \xff, with no line end")
    warning, failure, stray = objects(capfd.readouterr().err)
    assert "take care" in warning["message"]
    assert "ValueError" in failure["exception"]
    assert stray["message"] == "from C \ufffd, with no line end"


def test_quoted_text_cannot_forge_a_line_or_show_a_urls_secrets(capsys):
    hostile = "x\n2030-01-01 ERROR forged\r\x1b[2J\u2028y https://me:pw@host/file?sig=abc"
    with logging_as(Format.text, Level.info):
        log.info("%s", hostile, exc_info=ValueError(hostile))
    text = capsys.readouterr().err
    first, *others = text.splitlines()
    assert first.endswith(r"INFO x\n2030-01-01 ERROR forged\r\x1b[2J\ny https://host/file")
    assert [line[:4] for line in others] == ["    "] * 3
    assert not any(part in text for part in ("\x1b", "\r", "pw", "abc"))
