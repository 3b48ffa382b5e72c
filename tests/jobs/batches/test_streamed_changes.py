"""Streamed sources under `append`, `repack` and `find`."""

import json
from itertools import islice

import psutil
import pytest

from tests.jobs.batches.test_streamed import shards
from tests.support import wait_until
from tests.support.model import Passes
from tests.support.servers import replay
from tests.support.service import drawn, together


def test_appended_files_join_the_rest_of_the_epoch_at_any_world_size(service):
    (web, ids), job_keys = shards(service), {"seed": 3}
    appends = {5: shards(service, [9, 0, 14], "wx"), 40: shards(service, [6] * 5, "wy")}
    job = service.job(sources={"w": web}, **job_keys)
    model, batches = Passes(ids), []
    for world_size, steps in (4, 5), (2, 35), (1, 50):
        with service.ranks(job, world_size, start_step=len(batches)) as ranks:
            if more := appends.get(len(batches)):
                for rank in ranks:
                    rank.change(append={"w": more[0]["path"]})
                model.append(more[1])
            batches += together(ranks, steps)
        for batch in batches[-steps:]:
            model.serve(batch)
    status = service.status(job)["sources"]["w"]
    assert status["samples"] == len(model.times)
    assert status["epochs"] == pytest.approx(sum(model.times.values()) / len(model.times))
    later = [{"step": step, "append": {"w": more["path"]}} for step, (more, _) in appends.items()]
    unread = service.job(sources={"w": web}, schedule=later, **job_keys)
    assert replay(service.address, unread, 45, start=45) == batches[45:]


@pytest.mark.parametrize("step", [2, 30])
def test_what_is_appended_is_served_once_even_if_the_source_had_run_out(service, step):
    (web, ids), (more, new) = shards(service, [8, 0, 9, 3, 12, 0]), shards(service, [5, 6], "wx")
    sources = {"w": web | {"max_epochs": 1}, "a": {"path": service.rows("a", 40), "weight": 1}}
    later = [{"step": step, "append": {"w": more["path"]}}]
    read, sought = (service.job(sources=sources, schedule=later) for _ in range(2))
    batches = replay(service.address, read, 50)
    assert sorted(drawn(batches, "w")) == sorted(ids + new)
    assert replay(service.address, sought, 19, start=31) == batches[31:]


def test_a_swap_back_goes_on_with_what_was_appended(service):
    (web, ids), (more, new) = shards(service, [8] * 9), shards(service, [8] * 3, "wx")
    later = [
        {"step": 1, "append": {"w": more["path"]}},
        {"step": 5, "sources": {"w": {"path": service.rows("a", 40)}}},
        {"step": 7, "sources": {"w": web}},
        {"step": 8, "append": {"w": f"{more['path']}/000.jsonl"}},
    ]
    batches = replay(service.address, service.job(sources={"w": web}, schedule=later), 14)
    assert sorted(drawn(batches, "w")) == sorted(ids + new)


def documents(folder, files, count):
    """Files of documents in which each token comes once, and all the tokens."""
    folder.mkdir()
    tokens = iter(range(1, 10**9))
    for file in range(files):
        lines = (json.dumps({"ids": list(islice(tokens, 1 + n * 5 % 7))}) for n in range(count))
        (folder / f"{file:03}.jsonl").write_text("\n".join(lines))
    source = {"path": str(folder), "tokens": "ids", "streaming": True}
    return source, list(range(1, next(tokens)))


def mapped(service):
    """The streamed files that the server has in memory, whose disk an eviction would not free."""
    maps = psutil.Process(service.process.pid).memory_maps()
    return {each.path for each in maps if "/streams/" in each.path}


@pytest.mark.parametrize("mode", ["pack", "binpack"])
def test_repack_gives_new_neighbours_and_every_token_once_in_each_epoch(service, mode):
    web, tokens = documents(service.folder / f"repacked-{mode}", 5, 41)
    keys = {"mode": mode, "seq_len": 16, "repack": True, "pad_id": 0, "batch_size": 1}
    job, before = service.job(sources={"w": web | {"max_epochs": 2}}, **keys), mapped(service)
    with service.loader(job) as loader:
        rows = [tuple(batch["input_ids"][0].tolist()) for batch in loader]
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    for epoch in first, second:
        assert sorted(token for row in epoch for token in row if token) == tokens
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 4
    with service.loader(job, start_step=len(first) + 3, observe=True) as loader:
        assert tuple(next(loader)["input_ids"][0].tolist()) == second[3]
    wait_until(lambda: mapped(service) <= before, "the server to let go of the files", timeout=10)


def test_find_says_why_it_cannot_search_a_stream(service):
    (web, _), prepared = shards(service, [8, 8]), service.rows("w", 16)
    streamed = f"{web['path']}/000.jsonl"
    for first, then in (web, None), ({"path": prepared}, web), ({"path": web["path"]}, web):
        later = [{"step": 2, "sources": {"w": then}}] if then else []
        job = service.job(sources={"w": first}, schedule=later)
        answer = service.rest(
            "GET", f"/v1/jobs/{job}/find", params={"source": "w", "file": streamed, "row": 0}
        )
        assert (answer.status_code, "is streamed" in answer.text) == (422, True)
