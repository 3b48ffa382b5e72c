"""Appends and exclusions outlast the cache, although the order reads it."""

import shutil

from tests.jobs.changes.test_append_exclude import ids, served
from tests.jobs.changes.test_schedule import change
from tests.support import wait_until
from tests.support.service import Service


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
