"""A short trial, with one fault of each kind."""

from tests.faults.trial import FAULTS, run_trial


def test_the_promises_hold_while_servers_redis_and_ranks_fail(tmp_path):
    print(run_trial(tmp_path, faults=len(FAULTS), seed=0, longest_outage=2))
