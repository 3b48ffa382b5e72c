"""A run follows only the shapes that all its readers can."""

import pytest

from feedline_server.errors import Invalid
from feedline_server.jobs.state.run import Reader, ReaderProgress, Run
from feedline_server.jobs.state.shape_limits import ShapeLimits

AT_START = ReaderProgress(0, 0)
BOTH_FORMS = pytest.mark.parametrize("grouped", [False, True], ids=["listed", "grouped"])


def run_of(limits, grouped):
    run = Run(generation=1, world_size=len(limits), start=0, lease=0, inherited=0, grouped=grouped)
    readers = [Reader(f"r{n}", n, f"a-{n}", AT_START, 1, each) for n, each in enumerate(limits)]
    for reader in readers:
        run.add(reader, now=1)
    return Run.model_validate_json(run.model_dump_json()), readers


@BOTH_FORMS
def test_a_batch_size_must_suit_every_reader(grouped):
    run, _ = run_of([ShapeLimits(2), ShapeLimits(3)], grouped)
    run.check_shape(24, 512)
    with pytest.raises(Invalid, match=r"multiple of 6\.\nUse a batch_size of 12 or 24\."):
        run.check_shape(16, None)
    with pytest.raises(Invalid, match="batch_size 13 does not divide over 2 ranks"):
        run.check_shape(13, None)


@BOTH_FORMS
def test_a_reader_gives_its_reason_until_it_leaves(grouped):
    fixed = ShapeLimits(seq_len=32, reason="It is compiled.")
    run, readers = run_of([ShapeLimits(), fixed], grouped)
    run.check_shape(4, 32)
    with pytest.raises(Invalid, match=r"only seq_len 32, not 64\. It is compiled\."):
        run.check_shape(None, 64)
    run.close("r1", 1, AT_START, now=2)
    run.report("a", readers[:1], [], now=2)
    run.check_shape(None, 64)


@BOTH_FORMS
def test_a_released_client_follows_nothing(grouped):
    run, _ = run_of([ShapeLimits(), None], grouped)
    run.check_shape(None, None)
    with pytest.raises(Invalid, match="Upgrade the feedline package"):
        run.check_shape(4, None)


def test_limits_that_a_released_replica_dropped_are_unknown_until_they_are_reported_again():
    run, readers = run_of([ShapeLimits()], grouped=False)
    run = Run.model_validate(run.model_dump(exclude={"readers": {"r0": {"limits"}}}))
    with pytest.raises(Invalid, match="Upgrade the feedline package"):
        run.check_shape(None, 64)
    run.report("a", readers, [], now=2)
    run.check_shape(None, 64)
