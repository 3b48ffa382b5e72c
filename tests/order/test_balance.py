"""The order of a step's rows under `balance`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.limits import MAX_STEP_TOKENS
from feedline_server.order import balanced_order
from feedline_server.util.hashing import json_hash


def ordered(*steps):
    costs = np.array([cost for step in steps for cost in step], np.int64)
    return balanced_order(costs, np.array([len(step) for step in steps])).tolist()


def test_the_order_is_the_same_in_every_release():
    assert ordered([5, 90, 14, 14, 60, 1, 33, 47]) == [1, 5, 6, 0, 4, 3, 7, 2]
    assert ordered([9, 1, 4, 4, 7, 2]) == [0, 3, 1, 4, 2, 5]
    assert ordered([3, 8, 3]) == [1, 0, 2]
    large = [[(n * n * 7919) % 1009 for n in range(size)] for size in (64, 130, 384)]
    assert json_hash(ordered(*large)) == "03929f00804805d10b7df618"


@given(st.lists(st.lists(st.integers(0, 50), min_size=1, max_size=12), min_size=1, max_size=9))
def test_each_step_keeps_its_rows_and_is_ordered_as_if_alone(steps):
    alone = [ordered(step) for step in steps]
    assert [sorted(order) for order in alone] == [list(range(len(step))) for step in steps]
    assert ordered(*steps) == [row for order in alone for row in order]


@pytest.mark.parametrize("size", [64, 80, 96, 512, 1000])
def test_slices_of_eight_rows_or_more_cost_alike_at_every_power_of_two(size):
    costs = np.random.default_rng(size).integers(1000, 4097, (100, size)) ** 2
    order = np.reshape(ordered(*costs), costs.shape)
    assert (np.sort(order) == np.arange(size)).all()
    for world_size in (2**n for n in range(1, 7) if size % 2**n == 0 and size >= 8 * 2**n):
        ranks = np.take_along_axis(costs, order, 1).reshape(100, world_size, -1).sum(2)
        assert (ranks.max(1) / ranks.mean(1)).mean() < 1.02


def test_the_largest_step_does_not_overflow():
    most = (MAX_STEP_TOKENS // 4) ** 2
    assert ordered([most - 3, most, most - 1, most - 2]) == [1, 0, 2, 3]
