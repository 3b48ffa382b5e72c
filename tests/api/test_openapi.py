"""The OpenAPI document tells the truth, and no request that it suggests breaks the server."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wait_until
from tests.support.service import Service

SECONDS = os.environ.get("FUZZ_SECONDS", "10")
SEED = os.environ.get("FUZZ_SEED", "0")
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)
JOB = """
name: base
batch_size: 4
mode: pack
seq_len: 16
tokenizer: bytes
sources:
  web: {path: text.jsonl, weight: 3}
  math: {path: text.jsonl, weight: 1, max_epochs: 50}
schedule:
  - {step: 2, ramp_steps: 5, weights: {web: 1, math: 1}}
"""


@pytest.fixture(scope="module")
def operations(service):
    paths = service.rest("GET", "/openapi.json").json()["paths"]
    return {
        operation["operationId"]: operation | {"route": (method, path)}
        for path, methods in paths.items()
        for method, operation in methods.items()
    }


def examples(operation):
    body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
    return [example["value"] for example in body.get("examples", {}).values()]


def test_every_example_is_accepted(service, operations):
    record = json.dumps({"text": "a few words", "question": "1 + 1?", "answer": "2"}) + "\n"
    for name in ("web/0", "web-clean/0", "math", "code"):
        path = service.folder / f"data/{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(record * 50)
    jobs = examples(operations["create_job"])
    assert [service.submit(spec)["state"] for spec in jobs] == ["ready", "ready"]
    others = [o for name, o in operations.items() if name != "create_job"]
    cases = [(*operation["route"], body) for operation in others for body in examples(operation)]
    assert len(cases) > 10
    for number, (method, path, body) in enumerate(cases):
        job = f"example{number}"
        service.rest("POST", "/v1/jobs/pretrain/fork", {"name": job})
        answer = service.rest(method, path.format(job=job, name="web"), body)
        assert answer.is_success, (path, body, answer.text)


def test_routes_name_the_token_and_the_real_shape_of_a_refusal(service, operations):
    for operation in operations.values():
        if operation["route"][1].startswith("/v1"):
            assert operation["security"] == [{"token": []}]
            assert "/Refusal" in json.dumps(operation["responses"]["422"])
    document = service.rest("GET", "/openapi.json").json()["components"]
    assert document["securitySchemes"]["token"]["scheme"] == "bearer"
    assert "HTTPValidationError" not in document["schemas"]


def test_the_docs_page_loads_only_what_the_server_has(service):
    links = re.findall(r'(?:src|href)="(.*?)"', service.rest("GET", "/docs").text)
    assert len(links) == 3
    for link in links:
        assert link.startswith("static/")
        assert service.rest("GET", f"/{link}").status_code == 200


@pytest.mark.timeout(int(SECONDS) + 400)
def test_schemathesis_finds_no_fault(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "job.yaml").write_text(JOB)
    (tmp_path / "text.jsonl").write_text('{"text": "some words to pack"}\n' * 40)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        env = os.environ | hub | {"HF_HOME": str(tmp_path / "hub")}
        with Service(tmp_path, "job.yaml", "--data-root", "root", env=env) as server:
            wait_until(lambda: server.status("base").get("state") == "ready", "the job")
            with server.loader("base") as loader:
                next(loader)
            run = fuzz(server)
    log = server.log.read_text()
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in log
    assert re.search(r"'aim\d+' has scheduled the operator's change 3", log), run.stdout


def fuzz(server):
    # By default a count, since a slow machine would spend a few seconds on no case at all.
    is_timed = "FUZZ_SECONDS" in os.environ
    budget = ("--max-time", SECONDS) if is_timed else ("--max-examples", "10")
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
        *("--checks", CHECKS, "--phases", os.environ.get("FUZZ_PHASES", "fuzzing")),
        *("--seed", SEED, *budget, "--generation-database", "none"),
        *("--suppress-health-check", "all", "--no-shrink", "--continue-on-failure"),
    ]
    hooks = {"SCHEMATHESIS_HOOKS": "tests.api.aiming", "PYTHONPATH": str(Path(__file__).parents[2])}
    options = {"cwd": server.folder, "env": os.environ | hooks}
    run = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    (server.folder / "schemathesis.log").write_text(run.stdout + run.stderr)
    return run
