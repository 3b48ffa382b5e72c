"""The dashboard names the ranks that hold up a run, and no others."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.dashboard.page import Page
from tests.support import wait_until
from tests.support.servers import take


@contextmanager
def lockstep(service, job, folder):
    program = Path(__file__).with_name("lockstep.py")
    command = [sys.executable, program, service.address, job, "4", folder]
    env = os.environ | {"FEEDLINE_TOKEN": "full", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env):
        yield


def test_a_slow_rank_in_lockstep_is_named_wherever_it_is_slow_and_then_cleared(
    browser, service, tmp_path
):
    pytest.importorskip("torch")
    job, named = service.job(), set()

    def stragglers():
        readers = (service.status(job)["run"] or {}).get("readers", [])
        found = {(each["rank"], each["straggler"]) for each in readers if each["straggler"]}
        named.update(found)
        return found

    def at_the_top():
        return page.find("#rank-trouble").text.partition(" slower")[0]

    (tmp_path / "slow").write_text("2 before")
    with lockstep(service, job, tmp_path):
        page = Page(browser, service, job)
        for rank, place, cause in (2, "before", "step"), (0, "after", "step"), (3, "data", "data"):
            (tmp_path / "slow").write_text(f"{rank} {place}")
            wait_until(lambda each=(rank, cause): each in stragglers(), f"rank {rank}", 60)
            page.refresh()
            wait_until(lambda n=rank: str(n) in at_the_top(), "the page to name it")
            page.sees("#ranks", f"slow {cause}")
        (tmp_path / "slow").write_text("")
        wait_until(lambda: not stragglers(), "all to be cleared", 60)
        page.refresh()
        page.loses("#rank-trouble")
        page.sees("#rank-limits", "slow on its GPU")
    assert named == {(2, "step"), (0, "step"), (3, "data")}


def test_ranks_that_never_joined_or_have_gone_are_named_at_the_top(browser, service):
    job = service.job(batch_size=4096)
    with service.loader(job, rank=1, world_size=4096, token="full") as loader:
        with service.loader(job, rank=2, world_size=4096, token="full") as other:
            take(loader, 1), take(other, 1)
        page = Page(browser, service, job)
        page.sees("#rank-trouble", "Ranks 0, 3, 4, 5, 6 and 4,089 more never joined.")
        page.sees("#rank-trouble", "Rank 2 disconnected.")
        page.sees("#rank-limits", "The own step of 1 rank is not measured")
    page.refresh()
    page.loses("#rank-trouble")
