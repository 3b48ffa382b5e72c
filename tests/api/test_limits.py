"""What is past a limit, or malformed, is refused, and a trainer beside it comes to no harm."""

import json
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import InvalidError
from feedline._wire import SERVICE
from feedline.v1 import feedline_pb2 as pb
from feedline_server.errors import Invalid
from feedline_server.limits import check_json
from tests.support.servers import replay, take
from tests.support.service import Service

JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A server that would die if it took 1 GB more than it needs for a small job."""
    with Service(tmp_path_factory.mktemp("capped"), "--max-readers", 3) as server:
        replay(server.address, server.job(), 2)
        process = psutil.Process(server.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (1 << 30),) * 2)
        yield server
        assert "Traceback" not in server.log.read_text()


def refusal(answer):
    return answer.status_code, answer.json()["detail"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_request_is_refused(capped, chunked):
    body = b" " * (17 << 20)
    answer = httpx.post(f"{capped.url}/v1/jobs", content=iter([body]) if chunked else body)
    assert refusal(answer) == (413, "The request is over the limit of 16 MiB.")


def test_deep_nesting_is_refused(capped):
    answer = httpx.post(f"{capped.url}/v1/jobs", content=b"[" * 10**7, headers=JSON)
    assert refusal(answer) == (422, "The request is nested deeper than the limit of 32 levels.")


def test_brackets_in_strings_are_no_nesting():
    check_json(json.dumps({"note": '\\"[' * 99 + "\\", "list": [[]] * 99}).encode())
    with pytest.raises(Invalid):
        check_json(b'{"note": "]]]\\\\", "deep": ' + b"[" * 32)


def test_a_long_list_is_refused_at_its_first_bad_entry(capped):
    answer = capped.rest("POST", "/v1/jobs", capped.spec(schedule=[{}] * 400_000))
    assert answer.status_code == 422
    assert [line.split(":")[0] for line in answer.json()["detail"].splitlines()] == ["schedule.0"]


def test_too_many_values_are_refused(capped):
    status, detail = refusal(capped.rest("POST", "/v1/jobs", capped.spec(classes=[0] * 10**6)))
    assert status == 413
    assert "limit of 1,000,000 values" in detail
    check_json(json.dumps({"note": "," * 2 * 10**6}).encode())


def test_too_many_sources_are_refused(capped):
    sources = {f"s{number}": {"path": "none"} for number in range(10_001)}
    for path, body in (
        ("", capped.spec(sources=sources)),
        (f"/{capped.job()}/changes", {"sources": sources}),
    ):
        status, detail = refusal(capped.rest("POST", f"/v1/jobs{path}", body))
        assert status == 422
        assert "limit of 10,000" in detail


def test_a_step_of_too_many_tokens_is_refused(capped):
    spec = capped.spec(mode="pack", seq_len=1 << 20, batch_size=1 << 10, tokenizer="bytes")
    assert "limit is 268,435,456" in refusal(capped.rest("POST", "/v1/jobs", spec))[1]


def test_a_batch_of_too_many_bytes_is_refused_also_after_a_swap(capped):
    pq.write_table(pa.table({"id": ["x" * (1 << 20)]}), capped.folder / "large.parquet")
    with capped.loader(capped.job({"a": 5}, batch_size=4096)) as loader:
        take(loader, 20)
        loader.change(sources={"a": {"path": "large.parquet"}})
        with pytest.raises(InvalidError, match="limit is 1,024 MiB"):
            next(loader)


def test_too_many_readers_are_refused(capped):
    job = capped.job(batch_size=12)
    with capped.ranks(job, 3) as ranks:
        assert all(take(rank, 1) for rank in ranks)
        with pytest.raises(InvalidError, match="limit of 3 readers"):
            next(capped.loader(job, observe=True))


@contextmanager
def training(server):
    """Train on a new job while the block runs. What was trained on must equal the replay."""
    job, batches, done = server.job(), [], []
    with server.loader(job) as loader, ThreadPoolExecutor(1) as thread:

        def train():
            while not done:
                batches.extend(take(loader, 1))
                server.rest("GET", "/healthz")

        batches += take(loader, 1)
        trainer = thread.submit(train)
        try:
            yield job
        finally:
            done.append(True)
        trainer.result()
        assert len(batches) > 1
        batches += take(loader, server.status(job)["horizon"] - loader.step + 5)
    assert batches == replay(server.address, job, len(batches))


def test_malformed_messages_leave_a_trainer_unharmed(service):
    chance, huge = random.Random(0), (1 << 64) - 1
    with training(service) as job, grpc.insecure_channel(service.address) as channel:
        opens = [
            pb.Open(job=job, world_size=0),
            pb.Open(job=job, world_size=(1 << 32) - 1, rank=5),
            pb.Open(job=job, world_size=1, observe=True, start=pb.Position(step=huge)),
            pb.Open(job=job, world_size=1, start=pb.Position(step=1, identity="1..")),
            pb.Open(job="../\0" * 9999, world_size=1),
        ]
        changes = (
            "{",
            "[" * 10**6,
            "null",
            '{"weights": {"a": NaN}}',
            '{"weights": {"a": 1, "b": 2}}',
        )
        requests = [
            *(("Describe", each) for each in opens),
            *(("Read", pb.ReadRequest(open=each)) for each in opens),
            ("Read", pb.ReadRequest(open=pb.Open(job=job, world_size=1, generation=1))),
            ("Read", pb.ReadRequest(progress=pb.Progress(handed=huge))),
            ("Leave", pb.LeaveRequest(job=job, generation=huge, position=pb.Position(step=huge))),
            ("Leave", pb.LeaveRequest(job=job, progress=pb.Progress(finished=huge, handed=huge))),
            *(("Change", pb.ChangeRequest(job=job, generation=1, change=c)) for c in changes),
        ]
        messages = [(method, request.SerializeToString()) for method, request in requests]
        for method in ("Read", "Describe", "GetLoad", "Leave", "Change"):
            messages += [(method, chance.randbytes(size)) for size in range(0, 200, 10)]
            messages.append((method, bytes(17 << 20)))
        for method, message in messages:
            with pytest.raises(grpc.RpcError) as refused:
                list(channel.stream_stream(f"/{SERVICE}/{method}")(iter([message]), timeout=20))
            assert refused.value.code().name not in ("UNKNOWN", "DEADLINE_EXCEEDED"), refused.value
    assert "Traceback" not in service.log.read_text()


def test_a_flood_of_changes_leaves_a_trainer_unharmed(service):
    with (
        training(service) as job,
        ThreadPoolExecutor(32) as threads,
        httpx.Client(timeout=30) as client,
    ):
        url = f"{service.url}/v1/jobs/{job}/mixture"
        answers = threads.map(
            lambda n: client.patch(url, json={"weights": {"a": n % 7}}), range(400)
        )
        assert {answer.status_code for answer in answers} == {200}
    assert len(service.rest("GET", f"/v1/jobs/{job}/changes").json()) == 400
