"""Appends and exclusions outlast the cache, although the order reads it."""

import shutil

from tests.jobs.changes.test_append_exclude import command, ids, refusal, served
from tests.jobs.changes.test_schedule import change
from tests.support import wait_until
from tests.support.servers import replay
from tests.support.service import Service, drawn


def test_a_lost_cache_is_rebuilt_with_what_was_appended(tmp_path):
    with Service(tmp_path) as service:
        job = service.job({"a": 40})
        change(service, job, append={"a": service.rows("c", 24)})
        change(service, job, exclude={"a": [{"file": "c.jsonl", "row": n} for n in range(8)]})
        service.kill()
        shutil.rmtree(tmp_path / ".feedline/cache")
        service.start()
        assert service.rest("GET", "/v1/jobs").is_success
        wait_until(lambda: service.status(job)["state"] == "ready", "the rebuilding")
        assert served(service, job, 7) == sorted(ids("a", 40) + ids("c", 24)[8:])


def test_the_cure_is_named_when_the_files_with_exclusions_are_gone_too(tmp_path):
    with Service(tmp_path) as service:
        job = service.job({"a": 40})
        change(service, job, step=3, exclude={"a": [{"file": "a.jsonl", "row": 0}]})
        service.rest("POST", f"/v1/jobs/{job}/rewind", {"step": 4})
        service.kill()
        shutil.rmtree(tmp_path / ".feedline/cache")
        shutil.rmtree(tmp_path / "40")
        service.start()
        wait_until(lambda: service.status(job)["state"] == "failed", "the rebuilding to fail")
        swap, cure = {"a": {"path": service.rows("c", 24)}}, f"rewind {job} 2 --drop-changes"
        assert cure in service.status(job)["error"]
        assert cure in refusal(service, job, sources=swap)
        command(service, *cure.split())
        assert change(service, job, sources=swap)["state"] == "scheduled"
        wait_until(lambda: service.status(job)["state"] == "ready", "the cure")
        assert sorted(drawn(replay(service.address, job, 3, start=2), "c")) == sorted(ids("c", 24))
