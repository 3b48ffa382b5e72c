"""Reweighting on the dashboard sets what was typed, and nothing else."""

import pytest
from selenium.webdriver import Keys

from tests.dashboard.forms import Operator
from tests.support import wait_until

READ = """
const [reader, texts, done] = arguments;
import("./static/numbers.js").then((numbers) =>
  done(texts.map((text) => {
    try { return numbers[reader]("Field", text); } catch (error) { return error.message; }
  })));
"""
SECOND_CLICK = "arguments[0].dispatchEvent(new MouseEvent('click', {detail: 2, cancelable: true}))"
NO_NUMBERS = ["", " ", "50%", "-1", "1 2", "1,2,3", "1.2.3", "0x10", "2²", "1½", "1k"]
NO_NUMBERS += ["\N{ARABIC-INDIC DIGIT FIVE}", "1\N{FULLWIDTH DIGIT FIVE}"]
NO_NUMBERS += ["1e999", "1e-999", "NaN", "Infinity", "1/0", "0/0", "1,000.5", "1.000,5", ".", "e3"]
THREE = {"a": 40, "b": 24, "c": 16}


def test_a_number_is_read_as_meant_or_refused(browser, service):
    browser.get(service.url)
    both = {"0": 0, " 7 ": 7, "007": 7, "1e3": 1000, "1.5E3": 1500, "1 000": 1000}
    both |= {"1,000,000": 10**6}
    weights = {"0,5": 0.5, ",5": 0.5, "0,125": 0.125, ".5": 0.5, "1/3": 1 / 3, "1.000": 1}
    weights |= {"2e-7": 2e-7, "0/4": 0, "0.0e5": 0}
    no_wholes = ["0,5", "1.000", "1.5", "1/3", "1.55e1", "9007199254740993"]
    for reader, meant, refused in (
        ("readWeight", both | weights, [*NO_NUMBERS, "1,000", "12,345"]),
        ("readWhole", both | {"1,000": 1000}, NO_NUMBERS + no_wholes),
    ):
        texts = [*meant, *refused]
        read = dict(zip(texts, browser.execute_async_script(READ, reader, texts), strict=True))
        assert {text: got for text, got in read.items() if not isinstance(got, str)} == meant
        assert all(read[text].startswith("Field: ") for text in refused)


def test_the_step_dialog_reads_numbers_in_the_same_way(browser, service):
    page = Operator(browser, service, service.job())
    page.find("#open-inspect").click()
    page.type("step", "1,5\n")
    page.sees("#inspect .error", "Step: “1,5” cannot be read")
    page.type("step", "5,120\n")
    page.sees("#step-summary", "Step 5,120 has")


def test_only_edited_weights_are_sent_as_they_were_typed(browser, service):
    page = Operator(browser, service, service.job(THREE))
    page.open("reweight")
    page.sees("#reweight h2", f"Reweight in {page.job}")
    browser.switch_to.active_element.send_keys("1.0\n")
    page.sees("#reweight .error", "nothing to apply")
    page.type("a", "50%\n")
    page.sees("#reweight .error", "Weight of a: “50%” cannot be read")
    page.type("a", "0,5")
    page.type("b", "1/4")
    page.type("ramp", "1,5\n")
    page.sees("#reweight .error", "Ramp over steps: “1,5” cannot be read")
    assert page.changes() == []
    page.rest("PATCH", "mixture", {"weights": {"c": 0}})
    page.type("ramp", "1,000\n")
    page.closes()
    change = page.changes()[-1]
    assert (change["weights"], change["ramp_steps"]) == ({"a": 0.5, "b": 0.25}, 1000)
    assert page.weights(1000) == {"a": 0.5, "b": 0.25, "c": 0}
    assert browser.switch_to.active_element == page.find("#open-reweight")


def test_a_conflict_is_shown_and_overwritten_only_on_purpose(browser, service):
    page = Operator(browser, service, service.job())
    page.open("reweight")
    page.type("a", "3")
    page.rest("PATCH", "mixture", {"weights": {"a": 0, "b": 7}})
    for _ in range(2):
        page.press("Apply")
        page.sees("#reweight .error", "Change 1 sets the weight of 'a'")
    page.press("Show the present values")
    wait_until(lambda: page.value("b") == "7", "the present weights")
    page.field("a").send_keys(Keys.ENTER)
    page.sees("#reweight .review", "The weight of a is 0 at this step. It was 1 when you edited")
    browser.switch_to.active_element.send_keys(Keys.ENTER)
    assert page.weights() == {"a": 0, "b": 7}
    page.apply("Apply anyway")
    assert page.weights() == {"a": 3, "b": 7}


def test_the_form_shows_the_weights_where_the_change_lands(browser, service):
    schedule = [{"step": 100, "weights": {"a": 1, "b": 5, "c": 0}}]
    page = Operator(browser, service, service.job(THREE, schedule=schedule))
    page.open("reweight")
    page.type("a", "2")
    page.press("Apply")
    page.sees("#reweight .review", "Change 1 sets the weight of 'a' too, at step 100")
    browser.execute_script(SECOND_CLICK, page.find("#reweight [type=submit]"))
    page.type("step", "2e2")
    page.sees("#reweight", "weights at step 200")
    assert [page.value(name) for name in "abc"] == ["2", "5", "0"]
    page.apply()
    assert page.weights(199) == {"a": 1, "b": 5, "c": 0}
    assert page.weights(200) == {"a": 2, "b": 5, "c": 0}


def test_an_expanded_source_is_weighted_as_a_whole_or_by_its_parts(browser, service):
    path = service.records([{"id": str(n), "lang": "de" if n % 4 else "fr"} for n in range(40)])
    sources = {"web": {"path": path, "expand": {"column": "lang"}, "weight": 4}}
    sources["a"] = {"path": service.rows("a", 40), "weight": 1}
    page = Operator(browser, service, service.job(sources=sources))
    page.rest("PATCH", "mixture", {"weights": {"web/de": 1, "web/fr": 3}})
    page.open("reweight")
    page.type("web", "0.4")
    page.press("2 parts")
    assert [page.value("web/de"), page.value("web/fr")] == ["0.1", "0.3"]
    page.type("web/de", "2")
    assert page.value("web") == "2.3"
    page.apply()
    assert page.changes()[-1]["weights"] == pytest.approx({"web/de": 2, "web/fr": 0.3})
    page.rest("PATCH", "mixture", {"weights": {"web": 0}})
    page.open("reweight")
    page.type("web", "8")
    page.apply()
    assert page.weights() == pytest.approx({"web/de": 6, "web/fr": 2, "a": 1})


def test_many_weights_are_filtered_and_fit_a_phone(browser, service):
    path = service.records([{"id": str(n), "n": f"p{n:03}"} for n in range(150)])
    sources = {"web": {"path": path, "expand": {"column": "n"}, "weight": 0.0123}}
    page = Operator(browser, service, service.job(sources=sources))
    page.open("reweight")
    page.press("150 parts")
    page.sees("#reweight", "And 51 more")
    page.type("filter", " P149 \n")
    page.type("web/p149", "0.0001234")
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        for box in page.all("#reweight td input, #reweight .scroll"):
            assert box.get_property("scrollWidth") == box.get_property("clientWidth")
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    page.type("filter", "none")
    page.sees("#reweight", "1 weight edited")
    page.apply()
    assert page.changes()[-1]["weights"] == {"web/p149": 0.0001234}
