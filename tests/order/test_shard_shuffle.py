"""The order of a streamed source."""

from itertools import chain

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_server.order import Revision, ShardShuffle
from feedline_server.order.shard_shuffle import draw_limit
from tests.support.model import Passes

SIZES = st.lists(st.integers(0, 9), min_size=1, max_size=14).filter(any)


def windows_of(sizes, known=None, seed=0, shuffle=True):
    counted = {shard: sizes[shard] for shard in (range(len(sizes)) if known is None else known)}
    return ShardShuffle(seed, "web", [len(sizes)], counted, shuffle=shuffle)


def found(order, draw):
    """The shard, sample and epoch of a draw."""
    window = order.at(draw)
    shard, sample, epoch = (int(each[0]) for each in order.locate([window], np.array([draw])))
    return window.shards[shard], sample, epoch


@given(SIZES, st.integers(0, 99))
def test_once_per_epoch(sizes, seed):
    order, total = windows_of(sizes, seed=seed), sum(sizes)
    for epoch in (0, 1, 10**9):
        draws = [found(order, epoch * total + n) for n in range(total)]
        assert sorted(draws) == [(s, n, epoch) for s, size in enumerate(sizes) for n in range(size)]


@given(SIZES)
def test_a_draw_does_not_depend_on_how_much_has_been_counted(sizes):
    whole, known = windows_of(sizes), set()
    for draw in range(sum(sizes) + 1):
        while not (window := windows_of(sizes, known).at(draw)).draws:
            assert known.isdisjoint(window.shards)
            known.update(window.shards)
        assert found(windows_of(sizes, known), draw) == found(whole, draw)


@given(SIZES)
def test_several_windows_at_once_give_what_each_does_alone(sizes):
    order, draws = windows_of(sizes), range(3 * sum(sizes))
    windows = list(dict.fromkeys(map(order.at, draws)))
    shards = [shard for window in windows for shard in window.shards]
    places = np.transpose(order.locate(windows, np.array(draws))).tolist()
    assert [(shards[s], n, e) for s, n, e in places] == [found(order, draw) for draw in draws]


def test_without_shuffling_the_files_keep_their_order():
    order = windows_of([2, 0, 1, 1, 2], shuffle=False)
    expected = [(0, 0), (0, 1), (2, 0), (3, 0), (4, 0), (4, 1)]
    assert [found(order, draw)[:2] for draw in range(12)] == expected * 2


def test_deterministic_in_every_release():
    order = windows_of([2] * 6)
    draws = " ".join("{}.{}".format(*found(order, draw)) for draw in range(16))
    assert draws == "0.0 4.0 2.1 0.1 4.1 1.1 2.0 1.0 5.1 5.0 3.0 3.1 3.0 2.0 3.1 2.1"


class Reader:
    """Draws from a stream as a replica does, and counts only the shards that it is told to."""

    def __init__(self, partitions, revisions, most, shuffle):
        self.partitions, self.revisions, self._most = partitions, revisions, most
        self._shuffle, self._counted = shuffle, {}

    def take(self, draw):
        """The shard, sample and epoch of a draw, or None if the source has run out."""
        sizes, shards = list(chain(*self.partitions)), list(map(len, self.partitions))
        keys = {"shuffle": self._shuffle, "revisions": self.revisions, "max_epochs": self._most}
        while True:
            order = ShardShuffle(0, "web", shards, self._counted, **keys)
            if (window := order.at(draw)).draws:
                break
            assert set(window.shards) - self._counted.keys()
            self._counted |= {shard: sizes[shard] for shard in window.shards}
        totals = list(map(sum, self.partitions))
        if self._most and draw >= draw_limit(self.revisions, totals, self._most):
            assert order.total, "it ran out before that could be known"
            return None
        return found(order, draw)


def samples_of(partitions):
    return [(s, n) for s, size in enumerate(chain(*partitions)) for n in range(size)]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.none() | SIZES, st.integers(1, 6), st.integers(0, 50)), max_size=4),
    SIZES,
    st.sampled_from([None, 1, 2, 1.5]),
    st.booleans(),
)
def test_once_per_epoch_across_appends_and_sizes_of_window(log, first, most, shuffle):
    reader = Reader([first], [], most, shuffle)
    passes, draw = Passes(samples_of([first]), most and -(-most // 1)), 0
    for more, window, draws in [(None, 4, 0), *log, (None, 4, 60)]:
        had = samples_of(reader.partitions)
        reader.partitions += [more] if more else []
        reader.revisions = reader.revisions if draw else []
        reader.revisions.append(Revision(draw, len(reader.partitions), window, most))
        passes.append(samples_of(reader.partitions)[len(had) :])
        for _ in range(draws):
            if (taken := reader.take(draw)) is None:
                assert most == 1.5 or set(passes.times.values()) == {most}
                break
            resumed = Reader(reader.partitions, reader.revisions, most, shuffle)
            assert taken[2] == passes.epoch
            assert draw % 7 or resumed.take(draw) == taken
            passes.serve([taken[:2]])
            draw += 1


def test_appended_shards_are_spread_over_the_rest_of_the_epoch():
    revisions = Revision(), Revision(500, 2)
    counted = dict.fromkeys(range(1100), 1)
    order = ShardShuffle(0, "web", [1000, 100], counted, shuffle=True, revisions=revisions)
    is_new = [order.at(draw).shards[draw % 4] >= 1000 for draw in range(500, 1100)]
    assert 35 < sum(is_new[:300]) < 65
    assert (sum(is_new), order.epochs_by(1650)) == (100, 1.5)


def test_a_revised_order_is_deterministic_in_every_release():
    revisions = Revision(window=2), Revision(3, 2, 3)
    counted = dict.fromkeys(range(8), 2)
    order = ShardShuffle(0, "web", [6, 2], counted, shuffle=True, revisions=revisions)
    draws = " ".join("{}.{}".format(*found(order, draw)) for draw in range(3, 20))
    assert draws == "2.1 3.1 6.0 0.1 3.0 6.1 0.0 7.0 5.1 5.0 4.0 4.1 7.1 2.1 4.0 5.0 4.1"
