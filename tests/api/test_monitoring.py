"""Metrics, and gRPC's health and reflection."""

from importlib.metadata import version
from itertools import islice

import grpc
import httpx
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from feedline import Loader
from feedline._wire import SERVICE
from feedline_server import embedded
from tests.support import wait_until
from tests.support.servers import take, write_rows
from tests.support.service import together

Status = health_pb2.HealthCheckResponse


def scrape(server, **options):
    """A function that gives the values of a metric's samples that have some labels."""
    answer = httpx.get(f"{server.url}/metrics", verify=False, **options)
    assert answer.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = [s for family in text_string_to_metric_families(answer.text) for s in family.samples]
    return lambda name, **labels: [
        s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
    ]


@pytest.fixture
def serve(tmp_path):
    spec = {
        "name": "job",
        "batch_size": 4,
        "sources": {"a": {"path": write_rows(tmp_path, "a", 8)}},
    }
    return lambda store=None, **options: embedded(
        spec, store=store, cache=tmp_path / "cache", **options
    )


def test_metrics_follow_a_job_until_it_is_deleted(service):
    job = service.job()
    service.reweight(job, step=12, a=3, b=1)
    with service.ranks(job, 2) as ranks:
        together(ranks, 12)
        assert scrape(service)("feedline_job_live_ranks", job_name=job) == [2]
        assert scrape(service)("feedline_readers")[0] >= 2
    values = scrape(service)
    for name, labels, expected in [
        ("job_cursor", {}, [12]),
        ("job_horizon", {}, [12]),
        ("job_state", {"state": "ready"}, [1]),
        ("job_state", {"state": "failed"}, [0]),
        ("job_changes", {"state": "scheduled"}, [1]),
        ("job_world_size", {}, [2]),
        ("job_live_ranks", {}, [0]),
        ("source_share", {"source": "b"}, [0.25]),
        ("source_drawn_samples", {"source": "b"}, [48]),
        ("source_epochs", {"source": "b"}, [2]),
        ("rank_step", {}, [12, 12]),
    ]:
        assert values(f"feedline_{name}", job_name=job, **labels) == expected, name
    waited = [reader["waited"] for reader in service.status(job)["run"]["readers"]]
    assert values("feedline_rank_waited_seconds_total", job_name=job) == waited
    service.rest("DELETE", f"/v1/jobs/{job}")
    assert f'"{job}"' not in service.rest("GET", "/metrics").text


def test_metrics_name_the_release(service):
    assert scrape(service)("feedline_build_info", version=version("feedline")) == [1]


def test_an_odd_source_name_stays_text_and_skips_are_counted(service):
    name, path = 'é"} 1 \\n <b>{x="\\', service.records([{"id": "x"}] * 8 + [{"id": "y"}] * 3)
    job = service.job(sources={name: {"path": path, "where": {"id": "x"}}})
    assert scrape(service)("feedline_source_skipped", job_name=job, source=name) == [3]


def test_servers_in_one_process_count_apart_and_a_scrape_needs_a_token(serve):
    with serve() as busy, serve(reader_token="secret") as idle:
        with Loader(busy.address, "job", rank=0, world_size=1, format="numpy") as loader:
            take(loader, 3)
        values = scrape(busy)
        for name in ("frames_total", "sent_bytes_total", "frame_seconds_sum"):
            assert values(f"feedline_{name}")[0] > 0
        assert httpx.get(f"{idle.url}/metrics", verify=False).status_code == 401
        values = scrape(idle, headers={"Authorization": "Bearer secret"})
        assert values("feedline_frames_total") == [0]


def test_one_unreadable_job_does_not_spoil_a_scrape(serve):
    with serve() as server:
        server.operations.registry.store.create("broken", "uid", "{}", ["{}"])
        values = scrape(server)
    assert values("feedline_job_state", job_name="broken", state="unreadable") == [1]
    assert values("feedline_job_cursor") == [0]


def test_health_metrics_and_the_log_follow_the_store(serve, redis_server, caplog):
    caplog.set_level("INFO", "feedline_server")
    with serve(redis_server.url, token="secret") as server:
        channel = grpc.insecure_channel(server.address)
        stub, token = health_pb2_grpc.HealthStub(channel), {"Authorization": "Bearer secret"}
        assert stub.Check(health_pb2.HealthCheckRequest()).status == Status.SERVING
        watch = stub.Watch(health_pb2.HealthCheckRequest(service=SERVICE), timeout=60)
        assert next(watch).status == Status.SERVING
        redis_server.kill()
        assert scrape(server, headers=token)("feedline_job_cursor") == []
        assert next(watch).status == Status.NOT_SERVING
        assert scrape(server, headers=token)("feedline_store_up") == [0]
        redis_server.start()
        assert next(watch).status == Status.SERVING
        wait_until(lambda: scrape(server, headers=token)("feedline_job_cursor"), "the job")
    with channel:
        assert [answer.status for answer in islice(watch, 1)] == [Status.NOT_SERVING]
    events = [record.facts["event"] for record in caplog.records if hasattr(record, "facts")]
    assert [event for event in events if "store" in event] == ["store_lost", "store_back"]


def test_reflection_describes_the_service_without_a_token(serve):
    with serve(token="secret") as server, grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
        methods = DescriptorPool(database).FindServiceByName(SERVICE).methods_by_name
        assert set(methods) == {"Read", "Describe", "GetLoad", "Leave", "Change"}
        assert methods["Read"].input_type.full_name == "feedline.v1.ReadRequest"
