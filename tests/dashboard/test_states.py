"""What the dashboard shows of jobs that are not simply training."""

from selenium.webdriver import Keys

from tests.dashboard.page import Page
from tests.support import wait_until
from tests.support.servers import take

COUNT_REQUESTS = """
const send = fetch;
window.requests = 0;
window.fetch = (...all) => (requests++, send(...all));
"""


def test_a_job_is_followed_from_preparing_to_finished_to_deleted(browser, service):
    shut = service.folder / "shut"
    shut.touch()
    source = {"path": service.rows("held", 16), "transform": "gate:wait", "max_epochs": 1}
    spec = service.spec(sources={"held": source}, schedule=[{"step": 50, "weights": {"held": 2}}])
    job = service.rest("POST", "/v1/jobs", spec).json()["name"]
    try:
        page = Page(browser, service, job)
        page.sees("#state", "preparing")
        page.sees("#progress", "held")
    finally:
        shut.unlink()
    with service.loader(job, token="full") as loader:
        assert len(list(loader)) == 2
    page.refresh()
    page.sees("#state", "finished")
    page.sees("#legend", "Delivered")
    page.sees("#log", "not reached")
    page.find("#open-inspect").click()
    page.find("#inspect [name=whole]").click()
    page.sees("#rows", "Exclude")
    assert not browser.find_elements("css selector", "[data-writes]:enabled")
    for status in service.rest("GET", "/v1/jobs").json():
        assert service.rest("DELETE", f"/v1/jobs/{status['name']}").is_success
    page.refresh()
    page.sees("#missing", job)
    page.find("#missing a").click()
    page.sees("#empty", "No jobs yet")


def test_failures_of_a_job_a_swap_and_the_connection_are_told(browser, service):
    broken = service.folder / "broken.jsonl"
    broken.write_text('{"id": "a"}\n{"id":\n')
    failed = service.submit(service.spec(sources={"a": {"path": str(broken)}}))["name"]
    page = Page(browser, service, failed)
    page.sees("#failure", "broken.jsonl")
    job = service.job()
    browser.get(f"{service.url}/#job={job}")
    page.sees("#state", "ready")
    assert service.rest("PUT", f"/v1/jobs/{job}/sources/a", {"path": "broken.jsonl"}).is_success
    page.sees("#log", "broken.jsonl")
    browser.set_network_conditions(offline=True, latency=0, throughput=0)
    try:
        page.refresh()
        page.sees("#trouble", "The server does not answer")
    finally:
        browser.delete_network_conditions()
    page.refresh()
    page.sees("#legend", "Planned")
    page.loses("#trouble")


def test_many_sources_and_a_streamed_one_by_keyboard_and_on_a_phone(browser, service):
    sources = {f"s{n}": {"path": service.rows("a", 40), "weight": 2} for n in range(9)}
    stream = [service.records([{"id": f"w{n}"}] * 1000) for n in range(40)]
    job = service.job(sources=sources | {"web": {"path": stream, "streaming": True, "weight": 6}})
    with service.loader(job, token="full") as loader:
        take(loader, 5)
    page = Page(browser, service, job)
    page.sees("#sources", "streamed")
    page.sees("#legend", "others")
    page.find("#chart").send_keys(Keys.RIGHT)
    page.sees("#legend", "Planned at step 5")
    assert "others\n16.7%" in page.find("#legend").text
    page.find("#chart").send_keys(Keys.LEFT, Keys.LEFT, Keys.ENTER)
    page.sees("#step-summary", "Step 3 has 8 rows")
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        table = page.find("#sources")
        assert table.get_property("scrollWidth") == table.get_property("clientWidth")
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_hidden_tab_asks_nothing_and_catches_up_when_it_is_shown(browser, service):
    job = service.job()
    page = Page(browser, service, job)
    page.sees("#legend", "Planned")
    size = browser.get_window_size()
    browser.minimize_window()
    try:
        wait_until(lambda: browser.execute_script("return document.hidden"), "the tab to hide")
        browser.execute_script(COUNT_REQUESTS)
        page.refresh()
        service.reweight(job, a=1, b=3)
        assert browser.execute_script("return requests") == 0
    finally:
        browser.set_window_size(**size)
    page.sees("#log", "Weights: a 1, b 3")
    assert browser.execute_script("return requests") > 0


def test_a_warning_is_shown(browser, service):
    Page(browser, service, service.job({"a": 3})).sees("#warnings", "`batch_size` is 8")
