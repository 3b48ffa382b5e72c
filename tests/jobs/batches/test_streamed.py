"""Streamed sources keep the promises of prepared ones."""

import json
import os
import shutil
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest

from feedline import FeedlineError, InvalidError
from feedline_server.data.cache.entries import size_of
from tests.support import wait_until
from tests.support.servers import replay, take
from tests.support.service import Service, drawn, together

_numbers = count()
SIZES = [30, 7, 0, 41, 12, 25, 3, 19, 33, 8, 21]


def shards(service, sizes=SIZES, name="w", **columns):
    """A streamed source of files with these numbers of records, and all their ids."""
    folder, ids = service.folder / f"shards{next(_numbers)}", []
    folder.mkdir()
    for number, size in enumerate(sizes):
        own = [f"{name}{number}.{row}" for row in range(size)]
        lines = "".join(json.dumps({"id": id_, **columns}) + "\n" for id_ in own)
        (folder / f"{number:03}.jsonl").write_text(lines or "\n")
        ids += own
    return {"path": str(folder), "streaming": True, "weight": 1}, ids


def test_once_per_epoch_beside_a_prepared_source_at_any_world_size(service):
    web, ids = shards(service)
    job = service.job(sources={"w": web, "a": {"path": service.rows("a", 40), "weight": 1}})
    status = service.status(job)
    assert (status["steps_per_epoch"], status["sources"]["w"]["samples"]) == (None, None)
    with service.ranks(job, 4) as ranks:
        batches = together(ranks, len(ids) * 3 // 4 + 1)
    assert batches == replay(service.address, job, len(batches))
    seen = Counter()
    for batch in batches:
        seen.update(drawn([batch], "w"))
        whole, part = divmod(seen.total(), len(ids))
        assert Counter(seen[id_] for id_ in ids) == +Counter(
            {whole: len(ids) - part, whole + 1: part}
        )
    assert service.status(job)["sources"]["w"]["samples"] == len(ids)


@pytest.mark.parametrize("sizes", [SIZES, [4, 4, 4, 4, 0, 0, 0, 0, 0], [1] * 19])
def test_the_job_ends_where_the_stream_turns_out_to_end(service, sizes):
    web, ids = shards(service, sizes)
    job = service.job(sources={"w": web | {"max_epochs": 1}}, shuffle=False)
    with service.ranks(job, 2) as ranks:
        served = [id_ for step in zip(*ranks, strict=True) for half in step for id_ in half["id"]]
    assert served == ids[: len(ids) // 8 * 8]
    assert service.status(job)["sources"]["w"]["skipped"].get("unserved_at_end", 0) == len(ids) % 8


def test_a_seek_past_all_that_was_read_finds_where_a_source_ran_out(service):
    web, _ = shards(service)
    sources = {"w": web | {"max_epochs": 1.5}, "a": {"path": service.rows("a", 40), "weight": 1}}
    later = [{"step": 90, "sources": {"w": None}}]
    read, sought = (service.job(sources=sources, schedule=later) for _ in range(2))
    batches = replay(service.address, read, 100)
    assert len(drawn(batches, "w")) == sum(SIZES) * 3 // 2
    assert replay(service.address, sought, 5, start=95) == batches[95:]


def test_a_stream_is_swapped_in_live_and_goes_on_where_it_was(service):
    (web, ids), job = shards(service), service.job({"w": 16})
    with service.loader(job) as loader:
        take(loader, 2)
        loader.change(sources={"w": web})
        first = take(loader, 10)
        loader.change(sources={"w": {"path": service.rows("w", 16)}})
        take(loader, 2)
        answer = service.rest("PUT", f"/v1/jobs/{job}/sources/w", web).json()
        change = f"/v1/jobs/{job}/changes/{answer['id']}"
        step = wait_until(lambda: service.rest("GET", change).json()["step"], "the swap")
        take(loader, step - loader.step)
        rest = take(loader, len(ids) // 8 - 10)
    assert len(set(drawn(first + rest, "w")) & set(ids)) == len(ids) // 8 * 8


def test_a_step_is_traced_to_its_files_unless_that_is_far_off(service):
    web, _ = shards(service, [5] * 40)
    job = service.job(sources={"w": web})
    rows = service.rest("GET", f"/v1/jobs/{job}/steps/3").json()["rows"]
    places = [record for row in rows for record in row["records"]]
    traced = [f"w{int(place['file'][-9:-6])}.{place['row']}" for place in places]
    assert service.rest("GET", f"/v1/jobs/{job}/steps/24").status_code == 409
    assert [traced] == replay(service.address, job, 1, start=3)


def test_tokens_are_packed_file_by_file_and_evaluated_from_a_prepared_set(service):
    web, ids = shards(service)
    held = {"text": "id", "eval_path": service.rows("held", 3), "max_epochs": 1}
    job = service.job(
        sources={"w": web | held}, mode="pack", seq_len=16, tokenizer="bytes", batch_size=1
    )
    with service.loader(job) as loader:
        tokens = np.concatenate([batch["input_ids"].ravel() for batch in loader])
    assert Counter(tokens[tokens < 256].tolist()) == Counter("".join(ids).encode())
    assert service.status(job)["sources"]["w"]["tokens"] == (tokens < 257).sum()
    with service.loader(job, split="eval") as loader:
        assert bytes(next(loader)["input_ids"][0, :5].tolist()) == b"held0"


def test_without_steps_per_epoch_the_loader_has_no_length(service):
    web, _ = shards(service, [8, 8])
    with service.loader(service.job(sources={"w": web}, steps=3)) as loader:
        with pytest.raises(InvalidError, match="steps_per_epoch"):
            len(loader)
        assert len(list(loader)) == 3
    with service.loader(service.job(sources={"w": web}, steps_per_epoch=5)) as loader:
        assert len(loader) == len(list(loader.epoch())) == 5


@pytest.mark.parametrize("fault", ["vanishes", "grows", "is rewritten with its size and time"])
def test_a_file_that_is_no_longer_the_same_stops_the_job_with_its_name(service, fault):
    web, ids = shards(service, [8] * 16)
    job = service.job(sources={"w": web}, shuffle=False)
    before = replay(service.address, job, 16)
    path = service.folder / web["path"] / "009.jsonl"
    content, status = path.read_text(), path.stat()
    path.unlink()
    if fault != "vanishes":
        path.write_text(content * 2 if fault == "grows" else content.replace("w9", "x9"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    fork = service.rest("POST", f"/v1/jobs/{job}/fork", {"name": f"{job}-again"}).json()["name"]
    served = []
    with pytest.raises(FeedlineError, match=r"009\.jsonl has (changed|vanished)"):
        served += (id_ for batch in service.loader(fork) for id_ in batch["id"])
    assert served == ids[: min(len(served), 64)]
    stopped = service.status(fork)
    assert (stopped["state"], "009.jsonl" in stopped["error"]) == ("failed", True)
    path.write_text(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert replay(service.address, fork, 16) == before
    with service.loader(fork, start_step=0) as loader:
        assert take(loader, 16) == before
    assert service.status(fork)["state"] == "ready"


def test_a_later_file_with_other_columns_is_named(service):
    web, _ = shards(service, [8] * 8, n=1)
    (service.folder / web["path"] / "006.jsonl").write_text('{"id": null, "n": "one"}\n')
    job = service.job(sources={"w": web}, shuffle=False)
    with pytest.raises(InvalidError, match=r"006\.jsonl.*'n'"):
        replay(service.address, job, 8)


@pytest.mark.parametrize(
    ("job", "source", "named"),
    [
        ({"epochs": 2}, {}, "steps_per_epoch"),
        ({"eval_fraction": 0.1}, {}, "eval_path"),
        (
            {"mode": "bucket", "buckets": {8: 2}, "batch_size": None, "tokenizer": "bytes"},
            {},
            "bucket",
        ),
        ({}, {"expand": "file"}, "expand"),
        ({}, {"max_epochs": 0.5}, "max_epochs"),
    ],
)
def test_what_needs_all_the_data_is_refused(service, job, source, named):
    spec = service.spec(sources={"w": shards(service, [1])[0] | source}, **job)
    answer = service.rest("POST", "/v1/jobs", spec)
    assert answer.status_code == 422
    assert named in answer.json()["detail"]


def test_a_stream_needs_weights(service):
    sources = {"w": {"path": "w", "streaming": True}, "a": {"path": service.rows("a", 4)}}
    assert "`weight`" in service.rest("POST", "/v1/jobs", service.spec(sources=sources)).text


def test_ten_times_the_cache_size_streams_within_it_and_resumes_on_an_empty_cache(tmp_path):
    limit, shard_tokens = 8_000_000, 100_000
    for number in range(200):
        ids = np.arange(number * shard_tokens, (number + 1) * shard_tokens, dtype="u4") // 1000
        np.save(tmp_path / f"{number:03}.npy", ids.astype("u2"))
    sources = {"w": {"path": "*.npy", "streaming": True}}
    streams = tmp_path / ".feedline/cache/streams"
    with Service(tmp_path, "--cache-size", "8MB") as server:
        job = server.job(sources=sources, mode="pack", seq_len=1000, batch_size=200)
        rows, sizes = [], []
        with server.loader(job, fields=["input_ids"]) as loader:
            for batch in islice(loader, 100):
                rows.append(batch["input_ids"][:, 0].tolist())
                sizes.append(size_of(streams))
                if loader.step == 90:
                    state = loader.state_dict()
        assert sorted(row for step in rows for row in step) == list(range(20_000))
        assert max(sizes) <= limit
        server.kill_all()
        shutil.rmtree(streams)
        server.start()
        with server.loader(job, fields=["input_ids"]) as loader:
            loader.load_state_dict(state)
            assert next(loader)["input_ids"][:, 0].tolist() == rows[90]
            assert len(list(streams.glob("*/"))) <= 16


def test_a_window_of_eight_mixes_eight_files_throughout(service):
    web, _ = shards(service, [100] * 8)
    for window, kinds in ({}, 4), ({"window": 8}, 8):
        batches = replay(service.address, service.job(sources={"w": web | window}), 100)
        for start in 0, 40, 50, 90:
            assert len({id_[1] for id_ in drawn(batches[start : start + 10], "w")}) == kinds


def test_a_swap_of_only_the_window_repeats_and_loses_nothing(service):
    web, ids = shards(service, [8] * 24)
    windows = {3: 2, 9: 7, 17: 4}
    later = [{"step": s, "sources": {"w": web | {"window": w}}} for s, w in windows.items()]
    job = service.job(sources={"w": web | {"window": 1}}, schedule=later)
    batches = replay(service.address, job, 48)
    assert sorted(drawn(batches[:24], "w")) == sorted(drawn(batches[24:], "w")) == sorted(ids)
    mixed = [
        len({id_.split(".")[0] for id_ in drawn(batches[a:b], "w")})
        for a, b in [(2, 3), (3, 5), (9, 12)]
    ]
    assert mixed == [1, 2, 7]


def test_a_checkpoint_of_another_window_is_refused(service):
    web, _ = shards(service)
    with service.loader(service.job(sources={"w": web})) as loader:
        take(loader, 1)
        state = loader.state_dict()
    other = service.job(sources={"w": web | {"window": 2}})
    with service.loader(other) as loader, pytest.raises(FeedlineError, match=r"source.*'w'"):
        loader.load_state_dict(state)
