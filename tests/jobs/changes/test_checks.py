"""Changes that would harm a run are refused, and those that may surprise get a warning."""

import pytest

from feedline import InvalidError
from tests.jobs.changes.test_append_exclude import refusal
from tests.jobs.changes.test_schedule import change, log
from tests.support.servers import replay, take
from tests.support.service import drawn


def tokens(service, highest):
    return {"path": service.records([{"ids": [1, 2, highest]}] * 16), "tokens": "ids"}


def test_new_data_may_not_have_ids_that_the_model_has_never_had(service):
    keys = {"mode": "pack", "seq_len": 4, "tokenizer": "bytes", "repack": True}
    job = service.job(sources={"a": tokens(service, 500)}, **keys)
    assert "has the id 500" in service.status(job)["warnings"][0]
    beyond = tokens(service, 501)
    for body in ({"sources": {"b": beyond | {"weight": 1}}}, {"append": {"a": beyond["path"]}}):
        assert "no id above 500" in change(service, job, **body)["error"]
    assert change(service, job, sources={"a": tokens(service, 499)})["state"] == "scheduled"


def test_a_step_may_not_grow_past_the_limit_of_tokens(service):
    job = service.job(sources={"a": tokens(service, 3)}, mode="pack", seq_len=4, repack=True)
    change(service, job, step=9, seq_len=1 << 16)
    assert "From step 9 on, a step would have" in refusal(service, job, step=5, batch_size=1 << 13)
    shorter = change(service, job, step=10, seq_len=4)
    change(service, job, step=11, batch_size=1 << 13)
    answer = service.rest("DELETE", f"/v1/jobs/{job}/changes/{shorter['id']}")
    assert "From step 11 on, a step would have" in answer.text


def test_the_last_source_with_data_left_keeps_a_weight(service):
    spec = service.spec({"a": 8, "b": 40})
    spec["sources"]["a"]["max_epochs"] = 1
    job = service.submit(spec)["name"]
    assert "nothing left to give" in refusal(service, job, step=4, weights={"a": 1, "b": 0})
    assert log(service, job) == []


def test_a_swap_to_the_same_files_warns_of_repeats(service):
    job = service.job({"a": 40})
    both = {"path": [service.rows("a", 40), service.rows("c", 24)]}
    (warning,) = change(service, job, step=2, sources={"a": both})["warnings"][:1]
    assert "a.jsonl" in warning
    assert "come again" in warning
    other = change(service, job, step=3, sources={"a": {"path": service.rows("b", 24)}})
    assert "come again" not in str(other["warnings"])


def test_a_live_run_gets_only_shapes_that_it_can_follow(service):
    job = service.job()
    change(service, job, step=5000, batch_size=3)
    mended = change(service, job, step=5000, batch_size=4)
    with service.ranks(job, 2) as ranks:
        take(ranks[0], 1), take(ranks[1], 1)
        assert "over 2 ranks" in refusal(service, job, batch_size=5)
        answer = service.rest("DELETE", f"/v1/jobs/{job}/changes/{mended['id']}")
        assert "batch_size 3 does not divide" in answer.text
        assert change(service, job, batch_size=6)["state"] == "scheduled"


def test_a_trainer_reweights_the_sources_that_it_knows_and_the_next_is_warned(service):
    job = service.job()
    change(service, job, sources={"c": {"path": service.rows("c", 24), "weight": 1}})
    with service.loader(job) as loader:
        take(loader, 1)
        with pytest.raises(InvalidError, match="partial=True"):
            loader.change(weights={"a": 1, "b": 0})
        loader.change(weights={"a": 1, "b": 0}, partial=True)
        batches = take(loader, 2)
    assert [len(drawn(batches, name)) for name in "abc"] == [8, 0, 8]
    assert batches == replay(service.address, job, 2, start=1)
    with service.loader(job, start_step=0) as loader:
        take(loader, 1)
        assert "--drop-changes" in service.status(job)["warnings"][-1]
    assert "--drop-changes" not in str(service.status(job)["warnings"])
