"""Ranks are judged on how they have spent their time of late."""

import pytest

from feedline_server.jobs.serving.pace import PaceMeter
from feedline_server.jobs.state import rank_stats
from feedline_server.jobs.state.rank_stats import RankStats
from feedline_server.jobs.state.run import Pace, Reader, ReaderProgress, Run
from feedline_server.jobs.status.ranks import run_status


def paces(reports):
    """The pace after each report of (time, step, waited, busy)."""
    meter = PaceMeter(world_size=2)
    return [
        meter.measure(ReaderProgress(step, step, waited, busy=busy), now)
        for now, step, waited, busy in reports
    ]


def run_of(world_size):
    return Run(generation=1, world_size=world_size, start=0, lease=0, inherited=0)


def test_a_wait_is_forgotten_once_it_has_left_the_window():
    found = paces((now, max(0, now - 6) * 10, min(now, 6), None) for now in range(20))
    assert (found[3], found[6], found[19]) == (None, Pace(6000, 100, None), Pace(100, 0, None))


def test_long_steps_are_measured_over_three_of_them():
    found = paces((now, now // 60, 0, now // 60 * 30 + min(now % 60, 30)) for now in range(600))
    assert all(45 <= pace.busy <= 60 for pace in found[180:])


def test_a_rank_that_hangs_in_its_own_step_becomes_ever_busier():
    found = paces((now, min(now, 20), 0, max(0, now - 20)) for now in range(100))
    assert (found[20].busy, found[99].busy > 80) == (0, True)


@pytest.mark.parametrize(
    ("usual", "other", "verdict"),
    [
        (Pace(200, 0, 10), Pace(200, 0, 100), "step"),
        (Pace(200, 0, 10), Pace(200, 90, 10), "data"),
        (Pace(200, 0, 80), Pace(200, 0, 100), None),
        (Pace(200, 90, 10), Pace(200, 95, 5), None),
        (Pace(20, 0, 100), Pace(200, 0, 100), "step"),
        (Pace(20, 0, 10), Pace(6000, 0, 1), None),  # It joined first, and waited for the rest.
        (Pace(0, 0, 100), Pace(1, 0, 100), None),
        (Pace(20, 0, None), Pace(200, 0, None), "step"),  # From here on, clients of 0.1.0.
        (Pace(200, 0, 10), Pace(200, 0, None), None),
        (Pace(200, 0, None), Pace(200, 90, None), "data"),
    ],
)
def test_one_of_two_ranks_is_judged_against_the_other(usual, other, verdict):
    readers = [RankStats(0, 5, 0, True, usual), RankStats(1, 5, 0, True, other)]
    assert [each.straggler for each in run_status(run_of(2), readers, 0).readers] == [None, verdict]


def test_of_thousands_the_worst_are_listed_and_all_are_counted():
    readers = [
        Reader(f"{n:012}", n, "", ReaderProgress(5, 5), 1, pace=Pace(200, 0, max(10, n - 3995)))
        for n in range(4096)
    ]
    note = rank_stats.write_note(1, readers, [])
    stats = rank_stats._read_notes(1, ((note, 2**4096 - 1),)).values()
    status = run_status(run_of(4096), stats, 0)
    assert [each.rank for each in status.readers if each.straggler] == list(range(4031, 4096))
    assert (status.stragglers, status.timed_ranks, status.readers_left_out) == (65, 4096, 3840)
