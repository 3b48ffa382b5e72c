"""`feedline serve`: starting, stopping, and losing its store."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedline import NotFoundError, UnavailableError
from feedline_server.cli import main
from tests.support import wait_until
from tests.support.servers import replay, take, write_rows
from tests.support.service import Service

JOB = "name: job\nbatch_size: 4\nsources:\n  a: {path: a.jsonl}\n"


@pytest.fixture
def folder(tmp_path):
    write_rows(tmp_path, "a", 40)
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path


@pytest.fixture
def refusal(folder, monkeypatch, capsys):
    """Runs the command in this process, and returns the one error with which it ends."""
    monkeypatch.chdir(folder)

    def run(*arguments):
        ports = ["--grpc-port", "0", "--http-port", "0"]
        monkeypatch.setattr(sys, "argv", ["feedline", "serve", *ports, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        said = capsys.readouterr().err
        errors = [line for line in said.splitlines() if line.startswith("error: ")]
        assert (stop.value.code, len(errors), "Traceback" in said) == (1, 1, False), said
        return said

    return run


def ready(server):
    wait_until(lambda: server.status("job").get("state") == "ready", "the job")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (JOB + "sead: 1\n", "seed"),
        (JOB + "name: twice\n", "job.yaml, line 5"),
        (JOB + "steps: [\n", "job.yaml, line"),
        (JOB.replace("4", "four"), "batch_size"),
        (JOB.replace("}", ", weight: -1}"), "sources.a.weight"),
        (JOB.replace("a.jsonl", "gone.jsonl"), "gone.jsonl"),
        ("", "job.yaml must hold"),
    ],
)
def test_a_wrong_job_file_gets_one_message(folder, refusal, text, named):
    (folder / "job.yaml").write_text(text)
    assert named in refusal("job.yaml")


def test_a_missing_job_file_or_data_root_is_named(refusal):
    assert "gone.yaml" in refusal("gone.yaml")
    assert "--data-root" in refusal("--data-root", "gone")


def test_a_broken_record_is_named_and_leaves_no_job(folder, refusal):
    (folder / "a.jsonl").write_text(json.dumps({"id": "x"}) + "\n{broken\n")
    assert "a.jsonl, line 2" in refusal("job.yaml")
    (folder / "job.yaml").write_text(JOB.replace("a.jsonl", "gone.jsonl"))
    assert "gone.jsonl" in refusal("job.yaml")


def test_an_unreachable_store_is_retried_then_reported(refusal, monkeypatch, caplog):
    monkeypatch.setattr("feedline_server.api.server.STORE_TIMEOUT", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert place in refusal("--store", f"redis://{place}")
    assert "Trying again" in caplog.text


def test_sigterm_stops_it_cleanly_and_only_the_same_file_continues(folder, refusal):
    with Service(folder, "job.yaml") as server, ThreadPoolExecutor(1) as thread:
        ready(server)
        assert "--grpc-port" in refusal("--grpc-port", server.grpc_port)
        assert "--http-port" in refusal("--http-port", server.http_port)
        with server.loader("job") as loader:
            batches = take(loader, 50)
            reading = thread.submit(take, loader, 5_000)
            server.process.terminate()
            assert server.process.wait(30) == 0
            (folder / "other.yaml").write_text(JOB + "seed: 1\n")
            assert "'seed'" in refusal("other.yaml")
            server.start()
            batches += reading.result()
        assert batches == replay(server.address, "job", len(batches))
    assert "Traceback" not in server.log.read_text()


def test_readers_wait_out_redis_and_an_emptied_store_is_never_step_0(folder, redis_server, refusal):
    arguments = "job.yaml", "--store", redis_server.url
    with Service(folder, *arguments) as server:
        ready(server)
        with server.loader("job", timeout=2) as loader:
            batches = take(loader, 5)
            redis_server.kill()
            assert server.rest("GET", "/healthz").status_code == 200
            assert server.rest("GET", "/readyz").status_code == 503
            change = server.rest("PUT", "/v1/jobs/job/mixture", {"weights": {"a": 2}})
            assert change.status_code == 503
            with pytest.raises(UnavailableError, match=str(redis_server.port)):
                batches.extend(batch["id"] for batch in loader)
            redis_server.start()
            batches += take(loader, 30)
        assert batches == replay(server.address, "job", len(batches))
        redis_server.command("FLUSHALL")
        with pytest.raises(NotFoundError, match="has lost it"), server.loader("job") as loader:
            next(loader)
    assert "--fresh" in refusal(*arguments)
    with Service(folder, *arguments, "--fresh") as server:
        ready(server)
        assert server.status("job")["cursor"] == 0
