import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.order.mixture import UNIT, Mixture, apportion

weights = st.lists(st.floats(1e-6, 1e3) | st.just(0.0), min_size=1, max_size=40).filter(any)
positions = st.integers(0, 50) | st.integers(0, 10**13) | st.integers(0, 2**61)


@st.composite
def mixtures(draw):
    shares = apportion(draw(weights))
    return shares, Mixture(shares, [draw(st.integers(-3 * UNIT, 3 * UNIT)) for _ in shares])


@given(weights, st.integers(0, 10**13))
def test_each_member_is_within_two_draws_of_its_share(weights, draws):
    shares = apportion(weights)
    counts = Mixture(shares, [0] * len(shares)).counts(draws)
    assert sum(shares) == UNIT
    assert sum(counts) == draws
    for weight, count in zip(weights, counts, strict=True):
        assert abs(count - draws * weight / sum(weights)) < 2 + draws * len(weights) / UNIT


@given(mixtures(), positions)
def test_locating_agrees_with_counting_however_far_out(mixed, start):
    _, mixture = mixed
    members, turns = mixture.locate(np.arange(start, start + 20))
    for position, member, turn in zip(range(start, start + 20), members, turns, strict=True):
        expected = mixture.counts(position)
        assert expected[member] == turn
        expected[member] += 1
        assert mixture.counts(position + 1) == expected


@given(mixtures(), st.integers(1, 10**6))
def test_a_quota_is_met_exactly_where_it_is_said_to_be(mixed, quota):
    shares, mixture = mixed
    draws = mixture.draws_until([quota] * len(shares))
    assert max(mixture.counts(draws)) == quota
    assert max(mixture.counts(draws - 1)) == quota - 1


def test_a_weight_of_one_in_a_million_is_honoured():
    assert Mixture(apportion([1e-6, 1 - 1e-6]), [0, 0]).counts(10**7)[0] == 10
