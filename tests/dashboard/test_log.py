"""The log of changes, and the notices above it."""

from selenium.webdriver.support.select import Select

from tests.dashboard.forms import Operator


def test_a_change_to_come_that_the_log_leaves_out_can_be_cancelled(browser, service):
    schedule = [{"step": 100 * n, "weights": {"a": 1, "b": n}} for n in range(1, 16)]
    page = Operator(browser, service, service.job(schedule=schedule))
    page.sees("#left-out", "And 5 more")
    page.open("cancel")
    page.press("Cancel the change")
    page.sees("#cancel .error", "Choose a change.")
    Select(page.field("change")).select_by_visible_text("#14 · step 1,400")
    page.sees("#cancel pre", "Weight of b: 14")
    page.press("Cancel the change")
    page.sees("#notice", "Change #14 was cancelled.")
    assert [change["id"] for change in page.changes()] == [*range(1, 14), 15]


def test_a_warning_is_told_once_and_no_notice_outlives_its_job(browser, service):
    job = service.job()
    page = Operator(browser, service, job)
    page.open("swap")
    page.type("path", service.rows("a", 400))
    page.apply_despite("a pass through the data")
    page.sees("#warnings", "a pass through the data")
    assert page.text("main").count("a pass through the data") == 1

    page.open("reweight")
    assert service.rest("DELETE", f"/v1/jobs/{job}").is_success
    page.refresh()
    page.sees("#missing", job)
    page.closes()
    service.job(name=job)
    page.refresh()
    page.sees("#log", "has not been changed")
    assert page.text("#notice") == ""
