"""Every kind of change on the dashboard, and what the page then says of it."""

import json
import os

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.dashboard.conftest import Guarded
from tests.dashboard.forms import Operator
from tests.support import wait_until
from tests.support.hub import StandInHub
from tests.support.servers import take
from tests.support.stores import Site, lines, s3_env

LONG_ID = 2**60 + 1


def served(page, steps=2):
    with page.service.loader(page.job, token="full") as loader:
        return {row for batch in take(loader, steps) for row in batch}


def test_a_swap_starts_from_the_present_keys_and_keeps_what_was_typed(browser, service):
    def file(name):
        return service.records([{"id": f"{name}{n}", "user": LONG_ID - n} for n in (0, 1)] * 8)

    old = {"path": file("old"), "where": {"user": LONG_ID}}
    page = Operator(browser, service, service.job(sources={"a": old}))
    page.open("swap")
    assert page.value("path") == old["path"]
    assert json.loads(page.value("keys")) == {"where": old["where"]}
    page.press("Apply")
    page.sees("#swap .error", "nothing to apply")
    (service.folder / "torn.jsonl").write_text('{"id": "a"}\n{"id":\n')
    page.type("path", "torn.jsonl")
    page.press("Apply")
    page.sees("#swap .error", "torn.jsonl")
    assert (page.value("path"), page.changes()) == ("torn.jsonl", [])
    page.type("path", file("new"))
    page.apply()
    assert served(page) == {"new0"}
    page.refresh()
    page.open("Undo change 1")
    page.sees("#undo pre", old["path"])
    page.apply()
    assert page.rest("GET", "source?name=a")["spec"] == old


def test_a_swap_that_fails_in_the_background_can_be_edited(browser, service):
    page = Operator(browser, service, service.job())
    path = service.records([{"id": "fresh"}] * 24)
    page.open("swap")
    page.choose("b")
    wait_until(lambda: page.value("path").endswith("b.jsonl"), "the keys of b")
    page.type("path", path)
    page.type("keys", keys := '{"transform": "gate:wait", "columns": ["missing"]}')
    (shut := service.folder / "shut").touch()
    try:
        page.press("Apply")
        page.press("Apply without waiting")
        page.sees("#notice", "#1 gets its step once")
        page.sees("#log [aria-label='Cancel change 1']", "Cancel")
    finally:
        shut.unlink()
    page.sees("#notice", "#1 failed, and the job is as it was")
    assert not page.find("#failed-change").is_displayed()
    page.find("#notice button").click()
    assert [page.value(name) for name in ("source", "path", "keys")] == ["b", path, keys]
    page.type("keys", "")
    page.apply()
    page.sees("#log li", "Swap b")
    assert page.keys("b") == {"path": path}


def test_sources_are_added_appended_to_and_removed_and_the_batch_resized(browser, service):
    page = Operator(browser, service, service.job({"a": 16}))
    page.open("add")
    page.type("source", "a\n")
    page.sees("#add .error", "has a source a already")
    page.type("source", "c")
    page.type("weight", "1,5")
    page.type("path", service.rows("c", 8))
    page.apply_despite("an epoch stays")
    assert page.weights() == {"a": 1, "c": 1.5}
    page.open("append")
    page.choose("c")
    page.type("path", service.rows("c", 8))
    page.press("Apply")
    page.sees("#append .review", "nothing is added")
    page.type("path", f"{service.rows('d', 8)}\n{service.rows('e', 8)}")
    page.apply_despite("an epoch stays")
    page.open("remove")
    page.press("Remove")
    page.sees("#remove .error", "Choose a source")
    page.choose("a")
    page.apply_despite("an epoch stays", "Remove")
    page.open("batch-size")
    page.type("size", "2,4\n")
    page.sees("#batch-size .error", "cannot be read")
    page.type("size", "24")
    page.apply()
    assert sorted(row[0] for row in served(page, 1)) == sorted("cde" * 8)
    page.refresh()
    page.open("Undo change 2")
    page.sees("#undo .error", "cannot be undone")


def test_the_advice_on_epochs_can_be_followed(browser, service):
    page = Operator(browser, service, service.job({"a": 16}, epochs=2))
    page.open("swap")
    page.type("path", service.rows("long", 80))
    page.press("Apply")
    page.sees("#swap .review", "`steps_per_epoch: auto`")
    page.field("fit").click()
    page.apply()
    assert service.status(page.job)["steps"] == 20


def test_the_notice_follows_its_change_and_stays_with_its_job(browser, service):
    other, page = service.job(), Operator(browser, service, service.job())
    for weight in "23":
        page.open("reweight")
        page.type("a", weight)
        page.apply()
    page.rest("DELETE", "changes/2")
    page.refresh()
    page.sees("#notice", "#2 was cancelled")
    page.open("Cancel change 1")
    page.sees("#cancel", "Weights: a 2")
    page.press("Cancel the change")
    page.sees("#notice", "#1 was cancelled")
    assert page.changes() == []
    page.closes()
    page.hold("changes?partial")
    page.open("reweight")
    page.type("b", "4\n")
    page.holds()
    browser.get(f"{service.url}/#job={other}")
    page.sees("#name", other)
    page.release()
    page.refresh()
    assert not page.find("#notice").is_displayed()
    browser.back()
    page.sees("#notice", "#3 takes effect at step 0")


def test_a_change_that_has_been_sent_is_never_taken_for_one_that_was_not(browser, service):
    page = Operator(browser, service, service.job())
    page.hold("partial=")
    page.open("reweight")
    page.type("a", "2\n")
    page.holds()
    page.press("Cancel")
    page.closes()
    page.release()
    page.open("reweight")
    page.type("a", "3\n")
    page.release()
    page.holds()
    ActionChains(browser).send_keys(Keys.ESCAPE * 3).perform()
    assert not page.field("close").is_enabled()
    page.release("lose")
    page.sees("#reweight .error", "may have been made")
    page.sees("#notice", "may have been made")
    assert page.field("close").text == "Close"
    page.press("Apply")
    page.release()
    page.sees("#notice", "#1 takes effect")
    assert [change["weights"] for change in page.changes()] == [{"a": 3}]


def test_failed_changes_bury_no_newer_one_and_a_far_one_can_be_cancelled(service):
    schedule = [{"step": step, "weights": {"a": step, "b": 1}} for step in range(1, 13)]
    job = service.job(schedule=schedule)
    url, bad = f"/v1/jobs/{job}", {"path": service.rows("a", 40), "columns": ["missing"]}
    assert service.rest("PUT", f"{url}/sources/a", bad).is_success
    wait_until(lambda: service.rest("GET", f"{url}/changes/13").json()["error"], "the failure")
    service.reweight(job, a=2, b=1)
    service.reweight(job, 500, a=3, b=1)
    changes = service.rest("GET", f"{url}/overview").json()["changes"]
    assert [change["id"] for change in changes] == [13, 14, *range(1, 10), 15]


@pytest.fixture
def remote(tmp_path):
    """A server that reads S3 and the Hub from stand-ins."""
    with Site().serve() as s3, StandInHub() as hub:
        s3.files["corpus/web.jsonl"] = lines("s3", 16)
        hub.push("org/web", {"train.jsonl": lines("hub", 16)})
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= s3_env(s3.url) | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        env |= {"FEEDLINE_TOKEN": "full", "FEEDLINE_DATA_ROOT": f"s3://corpus/ {tmp_path}"}
        with Guarded(tmp_path, env=env) as server:
            yield server


def test_swaps_to_s3_and_the_hub(browser, remote):
    page = Operator(browser, remote, remote.job({"a": 16}))
    page.open("swap")
    page.type("path", "s3://other/web.jsonl")
    page.press("Apply")
    page.sees("#swap .error", "data root")
    page.type("path", "s3://corpus/web.jsonl")
    page.apply()
    assert {row[:3] for row in served(page)} == {"s3-"}
    page.open("swap")
    page.type("hub", "org/web\n")
    page.sees("#swap .error", "Empty one of the two")
    page.type("path", "")
    page.apply()
    step = page.changes()[-1]["step"]
    assert "hub-" in json.dumps(page.rest("GET", f"steps/{step}"))
    page.open("swap")
    assert (page.value("hub"), page.value("path")) == ("org/web", "")
