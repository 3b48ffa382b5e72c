"""Changes beside a replica of release 0.1.0. tests/containers/test_upgrade.py has a real one."""

import json
from contextlib import closing

import pytest

from feedline_server.data import PathResolver
from feedline_server.errors import Conflict
from feedline_server.jobs.changes import schedule
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.run_state import RunState
from feedline_server.spec.job import ChangeSpec, JobSpec


@pytest.fixture
def job(prepared, tmp_path):
    """A job that release 0.1.0 wrote last."""
    cache, events = prepared
    registry = Registry(str(tmp_path / "state.db"), cache, PathResolver(tmp_path))
    with closing(registry.store):
        drop_stamp(job := registry.insert("job", events, RunState()))
        yield job


def drop_stamp(job):
    """Do what a replica of release 0.1.0 does at each heartbeat."""
    stored = job.store.read(job.name)
    state = {key: value for key, value in json.loads(stored.state).items() if key != "stamp"}
    assert job.store.commit(job.name, job.uid, stored.revision, json.dumps(state))


def submit(job, **keys):
    return job.transact(lambda snapshot: schedule.submit(snapshot, ChangeSpec(**keys)))


def test_a_change_that_the_first_release_cannot_serve_waits_until_that_is_gone(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda _: drop_stamp(job))
        with pytest.raises(Conflict, match=r"release 0\.1\.0.*Upgrade"):
            submit(job, batch_size=4)
        assert not job.refresh().journal.changes
        assert submit(job, weights={"a": 1, "b": 2}).state == "scheduled"
    monkeypatch.setattr("feedline_server.jobs.state.run_state._STAMP_SURVIVAL", 0.2)
    assert submit(job, batch_size=4).state == "scheduled"


@pytest.mark.parametrize(
    ("keys", "in_rows", "in_tokens"),
    [
        ({"weights": {"a": 1}, "ramp_steps": 5, "steps": 9}, False, False),
        ({"sources": {"a": None}}, False, False),
        ({"sources": {"a": {"path": "new.jsonl"}}}, False, True),
        ({"sources": {"a": {"path": "new", "streaming": True, "window": 2}}}, True, True),
        ({"append": {"a": ["new.jsonl"]}}, True, True),
        ({"seq_len": 16}, True, True),
    ],
)
def test_which_changes_those_are(job, keys, in_rows, in_tokens):
    change = schedule.draft(job.snapshot, ChangeSpec.model_validate(keys), "operator")
    rows = job.snapshot.journal.spec
    tokens = JobSpec.model_validate(
        job.snapshot.journal.created.spec | {"mode": "pack", "seq_len": 8, "tokenizer": "bytes"}
    )
    assert change.stops_first_release(rows) == in_rows
    assert change.stops_first_release(tokens) == in_tokens
    assert not change.withdrawn("cancelled").stops_first_release(tokens)
