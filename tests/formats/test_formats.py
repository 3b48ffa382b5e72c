"""Stores, caches, checkpoints and exports of every released format give the batches they did."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from feedline import Control, Loader
from feedline_server import embedded
from feedline_server.cli.backups.on_server import OnServer
from feedline_server.data.cache import maps
from feedline_server.jobs.admin.backup.restore import find_saved, restore_all
from feedline_server.jobs.admin.export_restore import read_export
from feedline_server.jobs.state.run import ranks_of
from feedline_server.jobs.state.run_state import RunState
from tests.formats import batches


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


@contextmanager
def checked(release, store):
    """Serve the release's cache. After the block, its jobs must be as they were."""
    jobs = json.loads((release / "jobs.json").read_text())
    with embedded(store=store, cache=release / "cache") as server:
        yield (control := Control(server.url)), jobs
        for name, stored in jobs.items():
            status = control.status(name)
            assert status["cursor"] == 4
            for source, fields in stored["sources"].items():
                assert status["sources"][source].items() >= fields.items()
            assert "more of c" in [change["note"] for change in control.changes(name)]
            with Loader(server.address, name, format="numpy") as loader:
                loader.load_state_dict(stored["checkpoint"])
                if name != "streamed":  # Its files are not kept.
                    assert batches(loader, 8) == stored["batches"][4:]
                    loader.seek(0)
                    assert batches(loader, 4) == stored["batches"][:4]


def test_a_sqlite_store_opens(release):
    with checked(release, release / "state.db") as (control, jobs):
        assert len(control.jobs()) == len(jobs)


def test_a_redis_store_opens(release, redis_server):
    for command in json.loads((release / "redis.json").read_text()):
        redis_server.command(*command)
    with checked(release, redis_server.url) as (control, jobs):
        assert len(control.jobs()) == len(jobs)


def test_exports_restore(release):
    with checked(release, None) as (control, jobs):
        for stored in jobs.values():
            assert control.restore(stored["export"])["state"] == "ready"


def test_mirrors_restore(release):
    with checked(release, None) as (control, _):
        for mirror in list(release.glob("cache/jobs/*/*")):
            assert control.restore(read_export(mirror).model_dump())["state"] == "ready"


@pytest.mark.parametrize("release", [Path(__file__).with_name("v2")], indirect=True)
def test_a_backup_restores(release):
    with checked(release, None) as (control, stored):
        jobs = OnServer(control)
        saved = find_saved(Path(__file__).with_name("backup"), jobs)
        report = restore_all(jobs, saved, replace=False, with_lost=True)
        assert (report.jobs.keys(), report.errors) == (stored.keys(), {})


def test_a_run_that_is_stored_in_groups_opens():
    state = RunState.model_validate_json(Path(__file__).with_name("grouped_run.json").read_text())
    state.cursor = 0
    state.settle(now=1001)
    assert (state.cursor, state.run.is_complete) == (7, True)
    assert ranks_of(state.run.live(1001)) == 2**71 - 1


def test_a_released_layout_that_is_lost_while_open_is_rebuilt_as_an_index(release, monkeypatch):
    monkeypatch.setattr(maps, "trusted_until", lambda _: 0)
    jobs = json.loads((release / "jobs.json").read_text())
    with embedded(store=release / "state.db", cache=release / "cache") as server:
        for _ in range(2):
            for name in jobs.keys() - {"streamed"}:
                with Loader(
                    server.address, name, format="numpy", observe=True, start_step=0
                ) as own:
                    assert batches(own, 12) == jobs[name]["batches"]
            for path in release.glob("cache/layouts/*/tokens.bin"):
                # Not shortened in place: a closed reader's last frame may still be reading its map.
                path.unlink()
                path.write_bytes(b"")
    assert list(release.glob("cache/layouts/*/segments.bin"))
