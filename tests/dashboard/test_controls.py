"""The job picker, the reader token, the keyboard's place, and names in any script."""

from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from tests.dashboard.forms import Operator
from tests.dashboard.page import Page
from tests.support import wait_until

DRAW_A_CONTROL = """
const { el } = await import("./static/dom.js");
document.body.append(el("button", { id: "later", "data-writes": "" }, "Later"));
"""
LEFT_EDGES = """
const text = document.createTreeWalker(arguments[0], NodeFilter.SHOW_TEXT), edges = {};
while (text.nextNode()) for (const word of arguments[1]) {
  const at = text.currentNode.data.indexOf(word), range = new Range();
  if (at < 0) continue;
  range.setStart(text.currentNode, at);
  range.setEnd(text.currentNode, at + word.length);
  edges[word] = range.getBoundingClientRect().left;
}
return edges;
"""


def test_the_picker_names_the_open_job_and_opens_any_other(browser, service):
    first, _, last = sorted(service.job() for _ in range(3))
    page = Page(browser, service, first)
    for job, other in (first, last), (last, first):
        page.sees("#name", job)
        picker = Select(page.find("#jobs"))
        assert picker.first_selected_option.text == job
        picker.select_by_value(other)


def test_the_reader_token_disables_every_control_that_writes(browser, service):
    job = service.job()
    service.reweight(job, step=50, a=1, b=3)
    page = Page(browser, service, job, "reader")
    page.sees("#read-only", "Read-only")
    browser.execute_script(DRAW_A_CONTROL)
    service.reweight(job, step=60, a=1, b=4)
    page.refresh()
    page.sees("#log", "b 4")
    assert not browser.find_elements("css selector", "[data-writes]:enabled")
    assert page.find("#open-inspect").is_enabled()
    page.find("#forget").click()
    page.log_in("full")
    page.sees("#state", "ready")
    page.loses("#read-only")
    assert page.find("#open-reweight").is_enabled()


def test_a_refresh_keeps_the_keyboard_on_its_control(browser, service):
    job = service.job()
    service.reweight(job, step=50, a=1, b=3)
    page = Page(browser, service, job)
    page.sees("#log", "Step 50")
    browser.execute_script("document.querySelector('#log .step').focus()")
    service.reweight(job, step=60, a=1, b=4)
    page.refresh()
    page.sees("#log", "Step 60")
    assert browser.switch_to.active_element.text == "Step 50"


def test_one_escape_closes_a_form_and_gives_the_keyboard_back(browser, service):
    page = Operator(browser, service, service.job())
    page.open("reweight")
    page.type("a", "0" + Keys.ESCAPE)
    page.closes()
    assert (browser.switch_to.active_element.text, page.changes()) == ("Reweight", [])


def test_a_step_typed_at_once_replaces_the_one_on_show(browser, service):
    job = service.job()
    service.reweight(job, step=50, a=1, b=3)
    page = Operator(browser, service, job)
    page.find("#log .step").click()
    browser.switch_to.active_element.send_keys("7\n")
    page.sees("#step-summary", "Step 7 has")


def test_adding_a_source_names_the_one_that_it_would_replace(browser, service):
    sources = {"a/b": {"path": service.rows("a", 40)}}
    page = Operator(browser, service, service.job(sources=sources))
    page.open("add")
    page.type("source", "a\n")
    page.sees("#add .error", "The job has a source a/b already.")


def test_names_in_any_script_keep_their_place_and_are_found(browser, service):
    names = ["עברית", "عربي", "caf\u00e9", *"abcdef"]
    job = service.job(
        sources={name: {"path": service.rows("a", 40), "weight": 1} for name in names}
    )
    weights = {"weights": {names[0]: 7, names[1]: 9}}
    assert service.rest("PATCH", f"/v1/jobs/{job}/mixture", weights).is_success
    page = Page(browser, service, job)
    page.sees("#log", names[0])
    words = [names[0], "7", names[1], "9"]
    edges = browser.execute_script(LEFT_EDGES, page.find("#log li p"), words)
    assert sorted(words, key=edges.get) == words
    page.find("#source-filter").send_keys(" CAFE\u0301 ")
    wait_until(lambda: names[0] not in page.find("#sources").text, "the filter")
    assert names[2] in page.find("#sources").text
