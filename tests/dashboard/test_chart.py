"""The chart hides no source and no change."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_server.jobs.status.share_ranges import ShareRanges
from feedline_server.order import Change, MixtureSpec, OrderConfig, Source, Timeline
from tests.dashboard.page import Page


def spikes(many, gap, ramp_steps=0):
    """Changes that raise `a` from a half to 90%, each undone a step after it has got there."""
    up, down = {"weights": {"a": 9}, "ramp_steps": ramp_steps}, {"weights": {"a": 1}}
    starts = range(3, many * gap, gap)
    return [c for s in starts for c in (up | {"step": s}, down | {"step": s + ramp_steps + 1})]


def shares(service, job):
    """The chart, once it has all its bands."""
    reports = (service.rest("GET", f"/v1/jobs/{job}/shares").json() for _ in range(100))
    return next(each for each in reports if all(band["low"] for band in each["ranges"]))


def test_sources_with_equal_shares_lie_side_by_side(browser, service):
    page = Page(browser, service, service.job(dict.fromkeys("abcd", 40)))
    page.sees("#legend", "25.0%")
    script = "return [...document.querySelectorAll('#chart .planned')].map(e => e.points[0].y)"
    assert [b - a for a, b in pairwise(browser.execute_script(script))] == pytest.approx([3] * 3)


@pytest.mark.parametrize("ramp_steps", [0, 5])
@pytest.mark.parametrize("many", [15, 200])
def test_every_change_is_on_the_line_or_within_a_band(service, many, ramp_steps):
    report = shares(service, service.job(schedule=spikes(many, 37, ramp_steps)))
    line = {point["step"]: point["shares"][0] for point in report["target"]}
    for peak in range(3 + ramp_steps, many * 37, 37):
        bands = [band for band in report["ranges"] if band["start"] <= peak < band["stop"]]
        assert max([line.get(peak, 0), *(band["high"][0] for band in bands)]) == pytest.approx(0.9)
    assert bool(report["ranges"]) == (many == 200)
    assert len(line) < 300
    assert len(report["marks"]) + report["marks_left_out"] == 2 * many


def test_a_source_that_leads_for_one_step_is_charted_and_the_others_have_a_band(service):
    paused = {"z": {"path": service.rows("a", 40), "weight": 0}}
    spec = service.spec(dict.fromkeys("abcdefghij", 40), schedule=spikes(200, 9))
    spec["sources"] |= paused
    spec["schedule"] += [{"step": 45, "weights": {"z": 90}}, {"step": 46, "weights": {"z": 0}}]
    report = shares(service, service.submit(spec)["name"])
    assert (report["sources"][-1], report["others"]) == ("z", True)
    (band,) = (band for band in report["ranges"] if band["start"] <= 45 < band["stop"])
    assert band["high"][-2] == pytest.approx(0.9)
    assert (band["low"][-1], band["high"][-1]) == pytest.approx((0.03, 0.3))


def test_dense_changes_are_drawn_as_bands(browser, service):
    page = Page(browser, service, service.job(schedule=spikes(200, 9)))
    page.sees("#legend", "24 of 400 changes are flagged. Where changes are too dense")
    assert page.find("#chart .range").size["height"] > 50


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0, 6), st.sampled_from("abc"), st.integers(0, 9), st.integers(0, 9)),
        max_size=12,
    ),
    st.sampled_from([(4,), (4, 2)]),
    st.integers(0, 30),
)
def test_a_band_has_the_extremes_of_its_steps_as_sources_run_out(edits, rows, start):
    sizes = {"a": (9, 30), "b": (25, 4), "c": (9, 9), "d": (50, 20)}
    sources = {n: Source(n, n, sizes[n][: len(rows)], 1 if n in "ab" else None) for n in sizes}
    changes, step = [], 0
    for number, (gap, name, weight, ramp_steps) in enumerate(edits):
        step += gap
        what = {"removed": (name,)} if weight == 7 else {"weights": {name: weight}}
        changes.append(Change(step, str(number), ramp_steps=ramp_steps, **what))
    mixture = MixtureSpec(sources, dict.fromkeys(sources, 1.0))
    timeline = Timeline(OrderConfig(seed=0, rows=rows), mixture).with_changes(changes)
    ranges, span = ShareRanges(), range(start, start + 30)
    assert ranges.read(timeline, [span], seconds=0) == {span: None}
    found = ranges.read(timeline, [span], seconds=60)[span]
    for name in sources:
        own = [timeline.phase_at(step).shares.get(name, 0) for step in span]
        extremes = found.low.get(name, 0), found.high.get(name, 0)
        assert extremes == pytest.approx((min(own), max(own)))
    assert ranges.read(timeline, [span], seconds=0) == {span: found}
