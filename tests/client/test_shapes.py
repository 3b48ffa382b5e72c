"""A loader follows a new batch size or length, or one of the two is refused beforehand."""

from itertools import islice

import pytest

from feedline import InvalidError, Shape
from tests.support.servers import replay, take
from tests.support.service import together


def resize(service, job, **change):
    return service.rest("POST", f"/v1/jobs/{job}/changes", change)


def packed_job(service, **keys):
    documents = ({"ids": list(range(10 * n + 1, 10 * n + 2 + n % 9))} for n in range(200))
    source = {"path": service.records(documents), "tokens": "ids"}
    keys |= {"mode": "pack", "repack": True, "seq_len": 8, "batch_size": 4}
    return service.job(sources={"s": source}, **keys)


def test_micro_batches_epochs_and_checkpoints_follow_a_new_batch_size(service):
    job = service.job({"a": 64}, schedule=[{"step": 4, "batch_size": 16}])
    with service.loader(job, micro_batches=2) as loader:
        outlook = loader.outlook()
        assert (outlook.batch_sizes, outlook.later_shapes) == ((8,), (Shape(4, (16,), None),))
        early = take(loader, 10)
        state, lengths = loader.state_dict(), [len(loader)]
        first = early + [batch["id"] for batch in loader.epoch()]
        assert loader.epochs_done(0) == 1
        lengths.append(len(loader))
        second = [batch["id"] for batch in loader.epoch()]
    assert [len(rows) for rows in first + second] == [4] * 8 + [8] * 12
    assert lengths == [12, 8]
    for epoch in (first, second):
        assert sorted(row for rows in epoch for row in rows) == sorted(f"a{n}" for n in range(64))
    with service.ranks(job, 16) as ranks:  # Too many for the first size.
        for rank in ranks:
            assert rank.state_dict()["step"] == 10
            rank.load_state_dict(state)
        assert together(ranks, 1) == [first[10] + first[11]]


def test_a_trainers_new_shape_applies_to_its_next_step_whatever_was_prefetched(service):
    job = packed_job(service, eval_fraction=0.1)
    options = {"flatten": "fixed", "shift": True, "micro_batches": 2, "transform": lambda b, _: b}
    with service.ranks(job, 2, **options) as ranks:
        batches = [batch for rank in ranks for batch in islice(rank, 2)]
        for rank in ranks:
            assert rank.change(batch_size=8, seq_len=16)["step"] == 1
        batches += [batch for rank in ranks for batch in islice(rank, 2)]
        assert ranks[0].last.tokens == sum((batch["labels"] >= 0).sum() for batch in batches[4:])
        assert (ranks[0].outlook().batch_sizes, ranks[0].outlook().seq_len) == ((8,), 16)
    assert [batch["input_ids"].shape for batch in batches] == [(1, 8)] * 4 + [(1, 32)] * 4
    ids = [token for batch in batches for token in batch["input_ids"][0] if token]
    assert len(ids) == len(set(ids))
    with service.loader(job, split="eval") as held_out:
        assert {batch["input_ids"].shape for batch in held_out} == {(4, 8)}


def test_a_run_that_joins_is_checked_against_every_size_from_its_start_on(service):
    job = service.job(schedule=[{"step": 3, "batch_size": 12}, {"step": 6, "batch_size": 16}])
    for options, advice in [
        ({"world_size": 8}, r"(?s)at step 3\. batch_size 12 .* world size of 1, 2 or 4\."),
        ({"micro_batches": 8}, r"12 rows from step 3 on, .* Use one of 1, 2, 4\."),
    ]:
        with pytest.raises(InvalidError, match=advice):
            next(service.loader(job, **options))
    assert service.status(job)["run"] is None
    with service.loader(job, world_size=8, micro_batches=2, start_step=6) as loader:
        assert next(loader)["id"] == replay(service.address, job, 1, 6)[0][:1]


def test_a_change_is_refused_while_the_run_cannot_follow_it(service):
    job = service.job()
    with service.loader(job, world_size=2, micro_batches=2) as loader:
        take(loader, 2)
        assert "does not divide over 2 ranks" in resize(service, job, batch_size=9).text
        assert "Use a batch_size of 4 or 8" in resize(service, job, batch_size=6).text
        loader.micro_batches = 4
        take(loader, 4)
        with pytest.raises(InvalidError, match="Use a batch_size of 8 or 16"):
            loader.change(batch_size=12)
        loader.micro_batches = 1
        loader.change(batch_size=6)
        assert len(next(loader)["id"]) == 3


def test_a_loop_can_fix_its_shape_and_free_it_again(service):
    job = packed_job(service)
    with service.loader(job) as loader:
        loader.limit_shapes(seq_len=16, reason="It is compiled.")
        with pytest.raises(InvalidError, match=r"only seq_len 16, not 8\. It is compiled\."):
            next(loader)
        loader.limit_shapes(seq_len=8, rows_multiple=2, reason="It is compiled.")
        next(loader)
        assert "It is compiled." in resize(service, job, seq_len=16).text
        assert "multiple of 2" in resize(service, job, batch_size=3).text
        loader.limit_shapes()
        loader.change(seq_len=16, batch_size=3)
        assert next(loader)["input_ids"].shape == (3, 16)
    for bad in ({"seq_len": 0}, {"batch_size": "8"}, {"reason": "x" * 301}):
        with pytest.raises(InvalidError, match=f"{next(iter(bad))} must be"):
            loader.limit_shapes(**bad)


def test_an_observer_that_cannot_follow_a_change_is_stopped_before_it(service):
    job = service.job()
    with service.loader(job, observe=True, micro_batches=4) as observer:
        next(observer)
        assert resize(service, job, batch_size=6, step=10**6).is_success
        with pytest.raises(InvalidError, match="changes at step 1000000"):
            take(observer, 10**6)


def test_a_released_client_and_a_change_of_shape_exclude_each_other(service, monkeypatch):
    monkeypatch.setattr("feedline._rpc.request.FEATURES", ())
    job = service.job()
    with service.loader(job) as loader:
        next(loader)
        assert "Upgrade the feedline package" in resize(service, job, batch_size=4).text
    assert resize(service, job, batch_size=4, step=50).is_success
    with service.loader(job) as loader:
        with pytest.raises(InvalidError, match=r"at step 50\. .* Upgrade the feedline package"):
            next(loader)
        loader.seek(50)
        assert len(next(loader)["id"]) == 4
