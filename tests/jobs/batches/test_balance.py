"""`balance` through a real server: the same rows in each step, in one order for every reader."""

import random
from itertools import count

import numpy as np
import pytest

from feedline import Control, FeedlineError
from feedline_server.order import balanced_order
from tests import test_random_logs as logs
from tests.jobs.batches.test_streamed_changes import documents

PACK = {"mode": "pack", "seq_len": 16, "batch_size": 12}


def sources(service):
    """Two sources in which a token tells its document and its source."""
    rng, numbers = random.Random(0), count(1)
    found = {}
    for name, first in ("a", 0), ("b", 1000):
        records = [{"ids": [first + next(numbers)] * rng.randint(1, 16)} for _ in range(90)]
        found[name] = {"path": service.records(records), "tokens": "ids", "weight": 1}
    return found


def read(service, job, world_size, steps=8, **options):
    """Return each step's rows over all ranks, as their source and their tokens."""
    with service.ranks(job, world_size, observe=True, **{"start_step": 0} | options) as ranks:
        return [[row for rank in ranks for row in named_rows(rank)] for _ in range(steps)]


def named_rows(loader):
    rows = logs.rows_in(next(loader))
    return zip(loader.last.sources, rows, strict=True)


@pytest.mark.parametrize(
    "keys",
    [
        PACK,
        PACK | {"repack": True},
        PACK | {"mode": "binpack"},
        PACK | {"mode": "pad"},
        {"mode": "bucket", "buckets": {8: 24, 16: 12}, "batch_size": None},
    ],
    ids=str,
)
def test_each_step_has_its_rows_in_the_order_of_their_costs_at_any_world_size(service, keys):
    both = sources(service)
    later = {"step": 3, "exclude": {"a": {both["a"]["path"]: list(range(0, 90, 3))}}}
    keys = keys | {"sources": both, "schedule": [later]}
    plain, balanced = (service.job(balance=balance, **keys) for balance in (False, True))
    expected = []
    for rows in (before := read(service, plain, 1)):
        costs = [np.square(np.unique(ids, return_counts=True)[1]).sum() for _, ids in rows]
        expected.append([rows[n] for n in balanced_order(np.array(costs), np.array([len(rows)]))])
    assert expected != before
    for world_size in 1, 4:
        assert read(service, balanced, world_size) == expected
    assert read(service, balanced, 3, 3, start_step=5) == expected[5:]


@pytest.mark.parametrize("mode", ["pack, repack", "bucket"])
def test_find_and_steps_agree_with_what_is_served_through_random_changes(service, mode):
    job = logs.RandomJob(service, logs.MODES[mode] | {"balance": True}, 1)
    steps, _ = logs.train(service, job)
    steps += [
        [ids for _, ids in rows] for rows in read(service, job.name, 1, start_step=logs.STEPS)
    ]
    logs.check_find(service, job, steps)
    logs.check_full_step(service, job, steps[logs.STEPS])


def test_streamed_rows_are_balanced_and_find_follows_the_latest_steps(service):
    web, _ = documents(service.folder / "balanced", 3, 41)
    small = service.records([{"ids": [9000] * 16}])
    mixed = {"w": web | {"weight": 11}, "a": {"path": small, "tokens": "ids", "weight": 1}}
    plain, job = (service.job(sources=mixed, balance=each, **PACK) for each in (False, True))
    before, steps = read(service, plain, 1, 30), read(service, job, 4, 30)
    assert steps != before
    assert list(map(sorted, steps)) == list(map(sorted, before))
    with service.loader(job) as loader:
        assert [list(named_rows(loader)) for _ in range(24)] == steps[:24]
    found = Control(service.url).find(job, "a", small, 0)
    places = [*found["served"], found["next"]]
    assert [place["row"] for place in places[:5]] == [None] * 5
    assert {steps[place["step"]][place["row"]][0] for place in places[-16:]} == {"a"}


def test_evaluation_is_as_without_it(service):
    keys = PACK | {"sources": sources(service), "eval_fraction": 0.4}
    seen = []
    for balance in False, True:
        with service.ranks(service.job(balance=balance, **keys), 2, split="eval") as ranks:
            seen.append([[logs.rows_in(batch) for batch in rank] for rank in ranks])
    assert seen[0] == seen[1]
    assert all(seen[0])


def test_it_is_in_the_checkpoint_and_the_record_only_where_set(service):
    keys = PACK | {"sources": sources(service)}
    jobs = [service.job(**keys | more) for more in ({}, {"balance": False}, {"balance": True})]
    states = []
    for job in jobs:
        with service.loader(job) as loader:
            next(loader)
            states.append(loader.state_dict())
    assert states[0] == states[1]
    for job, state in (jobs[0], states[2]), (jobs[2], states[0]):
        refusal = pytest.raises(FeedlineError, match="differs from this one in balance, so")
        with service.loader(job) as loader, refusal:
            loader.load_state_dict(state)
            next(loader)
    exports = [Control(service.url).export(job) for job in jobs]
    assert [each["journal"][0]["format"] for each in exports] == [1, 1, 2]


def test_mode_rows_refuses_it(service):
    answer = service.rest("POST", "/v1/jobs", service.spec(balance=True))
    assert answer.status_code == 422
    assert "no effect in mode 'rows'" in answer.text
