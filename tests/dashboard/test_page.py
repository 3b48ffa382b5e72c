"""The dashboard, as an operator uses it."""

from tests.dashboard.forms import Operator
from tests.dashboard.page import Page
from tests.support.servers import take

MARKUP = "<img src=x onerror=alert(1)>"


def test_reweight_swap_and_inspect_show_markup_as_text(browser, service):
    source = {"path": service.records([{"text": MARKUP}] * 8), "weight": 1}
    job = service.job(sources={MARKUP: source, "__proto__": source})
    page = Operator(browser, service, job)
    page.sees("#legend", MARKUP)
    page.open("reweight")
    page.type("__proto__", "3")
    page.sees("#reweight tbody", "75.0%")
    page.find("#reweight [name=note]").send_keys(f"<b>{MARKUP}\n")
    page.sees("#notice", "#1 takes effect at step 0")
    page.sees("#log", f"<b>{MARKUP}")
    assert service.status(job)["sources"]["__proto__"]["share"] == 0.75
    page.open("swap")
    page.type("path", service.records([{"text": "fresh"}] * 8))
    page.apply()
    page.sees("#notice", "#2 takes effect at step 0")
    page.find("#open-inspect").click()
    page.sees("#rows", "fresh")
    assert any(MARKUP in pre.text for pre in browser.find_elements("css selector", "#rows pre"))
    assert len(browser.find_elements("tag name", "img")) == 1
    asked = browser.execute_script("return performance.getEntriesByType('resource').map(e=>e.name)")
    assert {url.startswith(f"{service.url}/") for url in asked} == {True}


def test_a_wrong_token_is_asked_for_again_and_a_reader_may_only_look(browser, service):
    page = Page(browser, service, service.job(), "wrong")
    page.sees("#login", "The token is wrong")
    page.log_in("reader")
    page.sees("#read-only", "Read-only")
    assert not page.find("#open-reweight").is_enabled()


def test_delivered_shares_are_those_of_the_rows_that_came(service):
    job = service.job(schedule=[{"step": 50, "ramp_steps": 30, "weights": {"a": 1, "b": 6}}])
    assert service.rest("POST", f"/v1/jobs/{job}/changes", {"skip_steps": 7, "step": 21}).is_success
    with service.loader(job, token="full") as loader:
        batches = take(loader, 150)
    spans = service.rest("GET", f"/v1/jobs/{job}/shares").json()["delivered"]
    assert (spans[0]["start"], spans[-1]["stop"]) == (0, 150)
    for span in spans:
        rows = [row[0] for batch in batches[span["start"] : span["stop"]] for row in batch]
        assert span["shares"] == [rows.count(name) / len(rows) for name in "ab"]
