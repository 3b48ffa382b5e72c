import tracemalloc
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.order.shuffle import derive_key, permute
from tests.order.helpers import batches, given_by, source, timeline


def shuffled(indices, size, key):
    count = len(indices)
    return permute(np.array(indices), np.full(count, size), np.full(count, key, np.uint64)).tolist()


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_every_size_is_permuted(size, key):
    assert sorted(shuffled(range(size), size, key)) == list(range(size))


@given(st.integers(10**6, 10**15), st.integers(0, 2**64 - 1))
def test_huge_sizes_give_distinct_places_within_range(size, key):
    places = shuffled([*range(500), *range(size - 500, size)], size, key)
    assert len(set(places)) == 1000
    assert 0 <= min(places) <= max(places) < size


def test_all_orders_of_a_few_samples_are_about_as_likely():
    orders = Counter(tuple(shuffled(range(4), 4, derive_key(n))) for n in range(2400))
    assert len(orders) == 24
    assert 50 < min(orders.values()) <= max(orders.values()) < 170


def test_neighbours_are_parted():
    places = np.array(shuffled(range(20_000), 20_000, derive_key(0)))
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.03
    assert abs(np.corrcoef(places, np.arange(20_000))[0, 1]) < 0.03


def test_a_sorted_source_is_mixed_from_the_start():
    first = given_by("a", batches(timeline([source("a", 1000)]), 100))
    assert 35 <= sum(sample < 500 for sample in first) <= 65


def test_each_epoch_and_each_seed_has_its_own_order():
    def epochs(seed):
        drawn = given_by("a", batches(timeline([source("a", 20)], seed=seed), 60))
        return [tuple(drawn[start : start + 20]) for start in (0, 20, 40)]

    assert len({*epochs(0), *epochs(1)}) == 6


def test_memory_does_not_grow_with_a_source():
    def peak(size):
        tracemalloc.start()
        batches(timeline([source("a", size), source("b", size)], rows=8), 100)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(10)
    assert peak(10**13) < 2 * peak(1000)
