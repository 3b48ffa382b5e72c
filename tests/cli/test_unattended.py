"""`feedline serve` as a container runs it: set up by variables, and stopped at any moment."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import trustme

from feedline_server import embedded
from tests.cli.test_environment import PASSWORD
from tests.support import wait_until
from tests.support.redis_server import RedisServer
from tests.support.servers import take, write_rows
from tests.support.service import Service


def job_file(folder, name, path="a.jsonl", **keys):
    spec = {"name": name, "batch_size": 4, "sources": {"a": {"path": path}}} | keys
    (folder / f"{name}.yaml").write_text(json.dumps(spec))
    return f"{name}.yaml"


def environment(**variables):
    return os.environ | {f"FEEDLINE_{name}": str(value) for name, value in variables.items()}


def stops_cleanly(server):
    server.process.terminate()
    return server.process.wait(30) == 0 and "Traceback" not in server.log.read_text()


def test_no_file_of_the_variable_takes_other_jobs_down(tmp_path, verb):
    write_rows(tmp_path, "a", 40)
    (tmp_path / "bad.jsonl").write_text("{nope\n")
    (tmp_path / "broken.yaml").write_text("name: [")
    code, said = verb("serve", JOBS="broken.yaml", GRPC_PORT=0, HTTP_PORT=0)
    assert (code, "error: broken.yaml" in said) == (1, True), "with no other job, it is an error"
    with embedded(job_file(tmp_path, "edited"), job_file(tmp_path, "gone")):
        (tmp_path / "gone.yaml").unlink()
    files = [
        *("broken.yaml", "gone.yaml", job_file(tmp_path, "edited", batch_size=2)),
        *(job_file(tmp_path, "lacking", "none.jsonl"), job_file(tmp_path, "bad", "bad.jsonl")),
        job_file(tmp_path, "new"),
    ]
    with Service(tmp_path, env=environment(JOBS=os.pathsep.join(files))) as server:
        wait_until(lambda: "'new' is ready at step" in server.log.read_text(), "the launch")
        for job in ("edited", "gone", "new"):
            with server.loader(job, observe=True) as loader:
                assert len(take(loader, 1)[0]) == 4
        assert "'batch_size'" in server.status("edited")["warnings"][0]
        assert len(server.rest("GET", "/v1/jobs").json()) == 3
    warnings = "".join(line for line in server.log.read_text().splitlines() if "WARNING" in line)
    for cause in ("broken.yaml", "gone.yaml", "'batch_size'", "none.jsonl", "bad.jsonl, line 1"):
        assert cause in warnings


def test_the_verbs_reach_the_server_by_its_own_variables(tmp_path, verb):
    authority = trustme.CA()
    for name in ("own", "other"):
        issued = authority.issue_cert("feedline.example")
        issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    (tmp_path / "token").write_text("abc\r\n")
    own = {"TLS_CERT": "own.pem", "TLS_KEY": "own.pem", "TOKEN_FILE": "token"}
    with embedded(token="abc", tls_cert=Path("own.pem"), tls_key=Path("own.pem")) as server:
        own |= {"HOST": "0.0.0.0", "HTTP_PORT": server.url.rpartition(":")[2]}
        assert verb("status", **own) == (0, "")
        assert "another certificate" in verb("status", **own | {"TLS_CERT": "other.pem"})[1]
        assert "no certificate in PEM" in verb("status", **own | {"TLS_CERT": "token"})[1]
        assert "is not trusted" in verb("status", "--url", server.url, **own)[1]
        assert "is not trusted" in verb("status", **own, URL=server.url)[1]
        assert "is not trusted" in verb("status", **own, TLS="true")[1]


def test_secrets_in_files_guard_it_and_a_frozen_store_does_not_hold_it(tmp_path, verb):
    write_rows(tmp_path, "a", 40)
    with RedisServer(tmp_path / "redis", "--requirepass", PASSWORD) as redis:
        secrets = {"STORE": redis.url, "STORE_PASSWORD": PASSWORD, "TOKEN": "abc"}
        for name, value in secrets.items():
            (tmp_path / name).write_text(f"{value}\r\n", "utf-8-sig")
        files = {f"{name}_FILE": name for name in secrets}
        env = environment(**files, JOBS=job_file(tmp_path, "job"), LOG_LEVEL="debug")
        with Service(tmp_path, env=env) as server:
            with server.loader("job", token="abc") as loader:
                take(loader, 3)
            assert server.rest("GET", "/v1/jobs").status_code == 401
            assert verb("prune", **files) == (0, "")
            twice = {"STORE": redis.url.replace("//", "//:abc@"), "STORE_PASSWORD": "abc"}
            assert "Keep one" in verb("prune", **twice)[1]
            redis.pause()
            assert stops_cleanly(server)
            redis.resume()
        assert "p@ss" not in server.log.read_text()
        assert "p%40ss" not in server.log.read_text()
    assert len([path for path in tmp_path.glob(".feedline/cache/jobs/*") if path.is_dir()]) == 1


def test_it_stops_in_a_download_that_never_ends(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(60)
        url = f"http://127.0.0.1:{mute.getsockname()[1]}/a.jsonl"
        with Service(tmp_path, job_file(tmp_path, "job", url)) as server, mute.accept()[0]:
            assert stops_cleanly(server)


def test_it_stops_while_it_is_imported(tmp_path):
    (tmp_path / "pyarrow.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    command = [sys.executable, "-m", "feedline_server", "serve"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False, timeout=60)
    assert (run.returncode, run.stderr) == (0, b"")
