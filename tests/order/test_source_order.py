"""Appends, exclusions and new shapes, in random logs, against a plain model."""

import random
from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from feedline_server.order import Change, Partition, Source
from feedline_server.order.draws import token_stream
from feedline_server.order.shuffle import permute, unpermute
from tests.order.helpers import batches, change, given_by, source, timeline
from tests.support.model import Passes


class Data:
    """A catalog of partitions whose records are the samples, or the pieces of a token stream."""

    def __init__(self):
        self.lengths, self.gone = {}, defaultdict(lambda: defaultdict(set))

    def add(self, lengths, seq_len=None):
        name = f"p{len(self.lengths)}"
        self.lengths[name] = lengths = np.array(lengths)
        tokens = int(lengths.sum())
        return Partition(name, (-(-tokens // (seq_len or 1)),), tokens)

    def items(self, partition, records=None):
        lengths = self.lengths[partition]
        records = range(len(lengths)) if records is None else records
        return [(partition, record, at) for record in records for at in range(lengths[record])]

    def pieces(self, _, partition):
        lengths = self.lengths[partition]
        blocks = np.add.reduceat(lengths, np.arange(0, len(lengths), token_stream.BLOCK))
        return SimpleNamespace(pieces=lengths.view([("length", "<i8")]), block_tokens=blocks)

    def emptied(self, _, partition, exclusions, binning):
        gone = set().union(*(self.gone[each][partition] for each in exclusions))
        return np.array(sorted(gone), np.int64)


def as_source(name, partition, max_epochs=None):
    return Source(name, partition.fingerprint, partition.sizes, max_epochs, partition.tokens)


def rows_of(line, step, rank=0, world_size=1):
    """Each row of a step: its source, and its (partition, record, token)s."""
    phase = line.phase_at(step)
    draws = phase.draws(range(step, step + 1), rank, world_size)
    rows = [(phase.sources[member].name, []) for member in draws.source]
    for member, each in enumerate(phase.sources):
        own, names = (
            np.flatnonzero(draws.source == member),
            [p.fingerprint for p in each.partitions],
        )
        if not line.config.seq_len:
            for row in own:
                rows[row][1].append((names[draws.partition[row]], draws.sample[row], 0))
            continue
        for places, cuts in phase.order_of(each).cuts(draws.sample[own]) if len(own) else ():
            for row, p, piece, at, n in zip(
                own[places].repeat(cuts.counts), *cuts[1:], strict=True
            ):
                rows[row][1].extend((names[p], piece, token) for token in range(at, at + n))
    return rows


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(token_stream, "BLOCK", 2)
    monkeypatch.setattr(token_stream, "_WINDOW_BLOCKS", 3)
    monkeypatch.setattr(token_stream, "_WINDOWS_AT_ONCE", 2)


def random_job(seed, seq_len):
    rng, data = random.Random(seed), Data()

    def partition():
        records = range(rng.choice([1, 3, 9, 25]))
        return data.add([rng.randint(1, 12) if seq_len else 1 for _ in records], seq_len)

    limits = {"a": None, "b": rng.choice([None, 1, 3])}
    sources = [as_source(name, partition(), most) for name, most in limits.items()]
    owned, log = {each.name: [each.fingerprint] for each in sources}, []
    for step in sorted(rng.choices(range(40), k=14)):
        effects, name, digest = {}, rng.choice("ab"), str(len(log))
        if rng.random() < 0.35:
            effects["appended"] = {name: (more := partition())}
            owned[name].append(more.fingerprint)
        if rng.random() < 0.4:
            effects["excluded"] = (name,)
            for each in rng.choices(owned[name], k=3):
                # One record stays, or the model would forget the source's epoch.
                records = range(each == owned[name][0], len(data.lengths[each]))
                data.gone[digest][each] |= set(rng.sample(records, min(2, len(records))))
        if rng.random() < 0.3:
            effects["batch_size"] = rng.choice([2, 4, 6])
        if seq_len and rng.random() < 0.3:
            effects["seq_len"] = rng.choice([1, 5, 16, 40])
        if rng.random() < 0.2:
            effects["weights"] = {"a": 1.0, "b": rng.choice([0.0, 0.3, 4.0])}
        log.append(Change(step, digest, **effects))
    keys = {"seed": seed, "shuffle": seed % 4 > 0, "seq_len": seq_len, "catalog": data}
    return data, sources, log, lambda: timeline(sources, None, log, 4, **keys)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("seq_len", [None, 8])
@pytest.mark.parametrize("seed", range(8))
def test_every_token_comes_once_in_an_epoch_under_any_log(seed, seq_len):
    data, sources, log, new_timeline = random_job(seed, seq_len)
    models = {s.name: Passes(data.items(s.fingerprint), s.max_epochs) for s in sources}
    line, size, width, steps = new_timeline(), 4, seq_len or 1, []
    for step in range(50):
        for each in (each for each in log if each.step == step):
            size, width = each.batch_size or size, each.seq_len or width
            for name in each.excluded:
                gone = data.gone[each.digest].items()
                models[name].exclude([i for p, records in gone for i in data.items(p, records)])
            for name, more in each.appended.items():
                models[name].append(data.items(more.fingerprint))
        steps.append(rows := rows_of(line, step))
        assert len(rows) == size
        assert all(0 < len(items) <= width for _, items in rows)
        for name, model in models.items():
            model.serve([item for owner, items in rows if owner == name for item in items])
    assert models["a"].epoch or len(models["a"].times) > 30
    for step in (49, 31, 7):
        fresh = new_timeline()
        assert rows_of(fresh, step, 0, 2) + rows_of(fresh, step, 1, 2) == steps[step]


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("seq_len", [None, 8])
@pytest.mark.parametrize("seed", range(3))
def test_a_record_is_found_in_just_the_rows_that_hold_it(seed, seq_len):
    _, _, _, new_timeline = random_job(seed, seq_len)
    line, found = new_timeline(), []
    for phase, steps in line.phases(range(45)):
        a = phase.sources[0]
        order, wanted = phase.order_of(a), [np.arange(1), *[np.arange(0)] * len(a.partitions[1:])]
        draws = range(
            *(sum(phase.state_at(s).drawn.get(a.key, ())) for s in (steps.start, steps.stop))
        )
        for epoch in {order.epoch_of(draw) for draw in draws}:
            own = order.draws_of(epoch, lambda _, wanted=wanted: wanted)
            found += [phase.place_of(0, 0, draw) for draw in own if draw in draws]
    seen = [
        (step, row)
        for step in range(45)
        for row, (_, items) in enumerate(rows_of(line, step))
        if any(item[:2] == ("p0", 0) for item in items)
    ]
    assert sorted(found) == seen != []


@pytest.mark.parametrize("size", [1, 2, 7, 1000, 65_537])
def test_a_shuffle_is_undone(size):
    indices, sizes, keys = np.arange(size), np.array([size]), np.array([size], np.uint64)
    assert (unpermute(permute(indices, sizes, keys), sizes, keys) == indices).all()


def test_an_exclusion_leaves_the_order_of_the_rest_alone():
    data = Data()
    data.gone["x"]["data"] = {3, 4, 17}
    log = [Change(5, "x", excluded=("a",))]
    plain = given_by("a", batches(timeline([source("a", 20)]), 60))
    left = given_by("a", batches(timeline([source("a", 20)], None, log, catalog=data), 45))
    assert left == (plain[:5] + [sample for sample in plain[5:] if sample not in (3, 4, 17)])[:45]


def test_appended_samples_are_spread_over_the_rest_of_the_epoch():
    log = [change(20, appended={"a": Partition("more", (40,))})]
    draws = timeline([source("a", 100)], None, log).phase_at(20).draws(range(20, 141))
    assert [draws.partition[at : at + 30].sum() for at in range(0, 120, 30)] == [10] * 4
    assert draws.epoch.tolist() == [0] * 120 + [1]


def test_a_source_that_has_run_out_serves_what_is_appended_once():
    log = [change(30, appended={"a": Partition("more", (6,))})]
    line = timeline([source("a", 10, 1), source("b", 10)], None, log)
    assert sorted(given_by("a", batches(line, 90, start=30))) == list(range(6))


@pytest.mark.parametrize("step", [0, 4])
def test_a_swap_back_goes_on_with_what_was_appended(step):
    log = [
        change(step, appended={"a": Partition("more", (16,))}),
        change(10, swapped=(source("a", 5, fingerprint="other"),)),
        change(12, swapped=(source("a", 20),)),
    ]
    line = timeline([source("a", 20)], None, log)
    rows = {rows_of(line, step)[0][1][0] for step in range(38) if step not in (10, 11)}
    assert len(rows) == 36


def stream(seed, epochs, lengths, seq_len=16):
    data = Data()
    only = as_source("a", data.add(lengths, seq_len))
    line = timeline([only], rows=only.sizes[0], seed=seed, seq_len=seq_len, catalog=data)
    return [
        [record for _, items in rows_of(line, epoch) for _, record, at in items if not at]
        for epoch in range(epochs)
    ]


def test_documents_get_new_neighbours_in_each_epoch_and_with_each_seed():
    orders = [*stream(0, 2, [5] * 600), *stream(1, 1, [5] * 600)]
    pairs = [set(pairwise(order)) for order in orders]
    assert all(len(pairs[n] & pairs[n - 1]) < 8 for n in range(3))


def test_the_order_of_a_token_stream_stays():
    assert stream(0, 2, list(range(1, 9))) == [[0, 5, 6, 3, 7, 4, 2, 1], [4, 6, 2, 5, 0, 1, 7, 3]]
    assert stream(0, 1, [1] * 70_000, 70_000)[0][::10_000] == [
        33585,
        33254,
        63817,
        42779,
        45339,
        42119,
        5859,
    ]


def test_the_order_after_an_append_stays():
    line = timeline([source("a", 4)], None, [change(1, appended={"a": Partition("more", (3,))})])
    rows = [rows_of(line, step)[0][1][0] for step in range(14)]
    assert (
        " ".join(f"{name[0]}{sample}" for name, sample, _ in rows)
        == "d1 d3 m1 d2 m2 d0 m0 m0 d2 d1 m1 d3 d0 m2"
    )
