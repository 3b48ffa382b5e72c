"""Remote sources through a real server."""

import os
import re

import pytest

from feedline import Control, FeedlineError
from feedline_server import embedded
from feedline_server.data import Cache, PathResolver, Preparer
from feedline_server.data.prepare.preview import preview_source, trial_schema
from feedline_server.errors import DataError
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec
from tests.data.token_files import write_datatrove, write_megatron
from tests.support.servers import replay, take
from tests.support.service import Service, together
from tests.support.stores import KEY_ID, SECRET, lines


@pytest.fixture(scope="module")
def service(bucket, site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    roots = {"FEEDLINE_DATA_ROOT": f"s3://corpus/jobs/ {site.url} {folder}"}
    with Service(folder, env=os.environ | roots) as service:
        yield service


def fill(put, folder, count, records=4):
    """Make some files, and return the ids in them."""
    names = [f"{folder}/{number:04}" for number in range(count)]
    for name in names:
        put(f"{name}.jsonl", lines(name, records))
    return sorted(f"{name}-{number}" for name in names for number in range(records))


def job(service, path, **keys):
    return service.job(sources={"a": {"path": path, "weight": 1, **keys}})


def epochs(service, name, ids, count=1, world_size=1):
    with service.ranks(name, world_size) as ranks:
        taken = [together(ranks, len(ids) // 8) for _ in range(count)]
    return [sorted(row for batch in epoch for row in batch) for epoch in taken]


@pytest.mark.parametrize("streaming", [False, True])
def test_once_per_epoch_from_a_server_that_keeps_failing(service, site, streaming):
    ids = fill(site.files.__setitem__, f"flaky{streaming}", 4)
    for number, faults in enumerate([[429], [500, "cut"], ["cut"], ["unsized"]]):
        site.faults[f"flaky{streaming}/{number:04}.jsonl"] += faults
    name = job(service, f"{site.url}/flaky{streaming}/{{0000..0003}}.jsonl", streaming=streaming)
    assert epochs(service, name, ids, 2) == [ids, ids]
    assert len(site.downloads(f"flaky{streaming}")) == 4 + 5


@pytest.mark.parametrize("world_size", [1, 4])
def test_each_object_is_read_once_for_any_number_of_ranks(service, bucket, world_size):
    folder = f"jobs/ranks{world_size}"
    ids = fill(bucket.put, folder, 14)
    name = job(service, f"s3://corpus/{folder}", streaming=True)
    assert epochs(service, name, ids, 2, world_size) == [ids, ids]
    assert len(bucket.downloads(f"{folder}/")) == 14


def test_a_prepared_object_is_downloaded_once_and_keyed_by_its_content(service, bucket):
    fill(bucket.put, "jobs/whole", 2)
    local = service.folder / "whole"
    local.mkdir()
    fill(lambda name, content: (local / name[-10:]).write_bytes(content), "jobs/whole", 2)
    path = "s3://corpus/jobs/whole/*.jsonl"
    service.job(sources={"a": {"path": path}, "b": {"path": path, "columns": {"id": "string"}}})
    names = [job(service, path), job(service, str(local))]
    assert len(bucket.downloads("jobs/whole/")) == 2
    exports = [service.rest("GET", f"/v1/jobs/{name}/export").text for name in names]
    remote, same = (re.findall(r'"fingerprint":"(\w+)"', export) for export in exports)
    assert remote == same != []
    assert not list(service.folder.rglob("downloads/*.tmp"))


def test_a_cache_that_is_only_read_serves_an_object_until_it_changes(service, bucket):
    fill(bucket.put, "jobs/cached", 1, 8)
    job(service, path := "s3://corpus/jobs/cached/")
    preparer = Preparer(Cache(service.folder / ".feedline/cache"), cached_only=True)
    arguments = (
        SampleSpec(),
        {"a": SourceSpec(path=path)},
        PathResolver(service.folder),
        lambda _: None,
    )
    assert preparer.prepare_job(*arguments)[1]["a"].samples == 8
    bucket.put("jobs/cached/0000.jsonl", lines("jobs/cached/000x", 8))
    with pytest.raises(DataError, match=r"lacks s3://corpus/jobs/cached/0000\.jsonl"):
        preparer.prepare_job(*arguments)
    preparer.close()


@pytest.mark.parametrize("how", ["changed", "vanished"])
def test_an_object_that_is_not_as_listed_stops_the_job(service, bucket, how):
    fill(bucket.put, f"jobs/{how}", 14)
    source = {"path": f"s3://corpus/jobs/{how}/", "weight": 1, "streaming": True}
    name = service.job(sources={"a": source}, shuffle=False)
    key = f"jobs/{how}/0013.jsonl"
    bucket.put(key, lines(f"jobs/{how}/else", 4)) if how == "changed" else bucket.remove(key)
    with service.loader(name) as loader, pytest.raises(FeedlineError, match=f"{key} has {how}"):
        take(loader, 7)


def test_no_secret_is_stored_logged_or_answered(service, site, bucket):
    fill(bucket.put, "jobs/secret", 2)
    name = job(service, "s3://corpus/jobs/secret/", streaming=True)
    told = [service.rest("GET", f"/v1/jobs/{name}{part}").text for part in ("", "/export")]
    bucket.faults.append(403)
    paths = "s3://corpus/jobs/secret/", f"{site.url}/a.txt?key={SECRET}", f"s3://a:{SECRET}@corpus"
    for path in paths:
        refused = service.rest("POST", "/v1/jobs", service.spec(sources={"a": {"path": path}}))
        told.append(refused.text)
        assert "redentials" in refused.text
    swap = service.rest("PUT", f"/v1/jobs/{name}/sources/b", {"path": paths[1], "weight": 1})
    assert swap.status_code == 422
    kept = [path.read_bytes() for path in service.folder.rglob("state.db*")]
    for text in [*told, swap.text, service.log.read_text(), *map(str, kept)]:
        assert SECRET not in text
        assert KEY_ID not in text


def test_a_url_outside_the_roots_is_forbidden_before_any_request(service, bucket):
    spec = service.spec(sources={"a": {"path": "s3://corpus/jobs-private/"}})
    assert service.rest("POST", "/v1/jobs", spec).status_code == 403
    assert not [path for _, path in bucket.requests if "private" in path]


def test_a_stream_sent_to_a_job_from_a_file_stays_within_the_roots(site, tmp_path):
    fill(site.files.__setitem__, "own", 1, 8)
    fill(site.files.__setitem__, "sent", 14, 8)
    own = {"path": f"{site.url}/own/0000.jsonl", "streaming": True, "weight": 1}
    spec = {"name": "j", "batch_size": 8, "shuffle": False, "sources": {"a": own}}
    spec["schedule"] = [{"step": 1, "sources": {"b": own}}]
    with embedded(spec, store=None, cache=tmp_path, data_roots=[f"{site.url}/sent/"]) as server:
        control, path = Control(server.url), f"{site.url}/sent/{{0000..0013}}.jsonl"
        change = control.change("j", step=2, sources={"a": None, "b": own | {"path": path}})
        assert control.wait("j", change["id"])["state"] == "scheduled"
        site.files["private/13.jsonl"] = site.files["sent/0013.jsonl"]
        site.redirects["sent/0013.jsonl"] = "/private/13.jsonl"
        assert len(replay(server.address, "j", 2)) == 2
        with pytest.raises(FeedlineError, match="redirects"):
            replay(server.address, "j", 16)
    assert not site.downloads("private/")


def test_a_dry_run_reads_the_first_and_last_object(bucket, tmp_path):
    fill(bucket.put, "dry", 5)
    cache, resolver = Cache(tmp_path), PathResolver(tmp_path)
    batch_schema = trial_schema(cache, SampleSpec(), resolver)
    seen = preview_source(cache, batch_schema, "a", SourceSpec(path="s3://corpus/dry"), resolver)
    assert (seen.problem, seen.files, seen.columns) == (None, 5, {"id": "string"})
    assert bucket.downloads("dry/") == ["/corpus/dry/0000.jsonl", "/corpus/dry/0004.jsonl"]


@pytest.mark.parametrize("streaming", [False, True])
def test_remote_token_files_are_copied_with_their_indexes(
    service, site, bucket, tmp_path, streaming
):
    write_megatron(tmp_path / "a", [[1, 2, 3], [4, 5]])
    write_datatrove(tmp_path / "b", [[1, 2, 3], [4, 5]])
    for file in tmp_path.iterdir():
        site.files[f"ids/{file.name}"] = file.read_bytes()
        bucket.put(f"jobs/ids/{file.name}", file.read_bytes())
    for source in (
        {"path": f"{site.url}/ids/b.ds"},
        {"path": "s3://corpus/jobs/ids/a", "format": "megatron"},
        {"path": "s3://corpus/jobs/ids/"},
    ):
        sources = {"a": source | {"streaming": streaming}}
        with service.loader(service.job(sources=sources, mode="pack", seq_len=5)) as loader:
            assert next(loader)["position_ids"][0].tolist() == [0, 1, 2, 0, 1]
