"""Looking into a step: finding a bad record, tracing it and excluding it."""

import numpy as np
import pytest
from selenium.webdriver import Keys

from tests.dashboard.page import Page
from tests.support import wait_until
from tests.support.servers import take

GARBAGE = "\x00\x1b<b>zzqx</b>😀"
BYTES = {"tokenizer": "bytes", "batch_size": 2}


class StepDialog(Page):
    def __init__(self, browser, service, job, step=0):
        super().__init__(browser, service, job)
        self.sees("#legend", "step")
        self.find("#open-inspect").click()
        self.sees("#step-summary", "rows")
        if step:
            self.type("step", step)
            self.sees("#step-summary", f"Step {step} ")

    def type(self, name, value):
        self.find(f"#inspect [name={name}]").send_keys(Keys.CONTROL, "a", Keys.NULL, f"{value}\n")

    def press(self, text, within="#inspect"):
        parent = self.find(within) if isinstance(within, str) else within
        parent.find_element("xpath", f".//button[contains(., '{text}')]").send_keys(Keys.ENTER)

    def show_whole(self):
        self.press("Show whole")
        self.sees("#rows", "Show less")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    @property
    def focused(self):
        return self.browser.switch_to.active_element


def train(service, job, steps):
    with service.loader(job, token="full") as loader:
        for _ in range(steps):
            next(loader)
    wait_until(lambda: service.status(job)["cursor"] >= steps, "the cursor")


def test_a_garbage_record_among_17_is_found_traced_and_excluded(browser, service):
    texts = [f"An ordinary record, {n:02}." for n in range(34)]
    texts[11] = GARBAGE.ljust(len(texts[0]) - 3)
    path = service.records([{"text": text} for text in texts])
    shape = {"mode": "pack", "seq_len": 17 * 24, "shuffle": False}
    job = service.job(sources={"web": {"path": path}}, **shape, **BYTES)
    train(service, job, 15)
    page = StepDialog(browser, service, job)
    page.sees("#inspect-title", job)
    page.sees("#rows", "and 13 more")
    assert all(text.endswith("…") and "zzqx" not in text for text in page.texts("#rows pre"))

    page.show_whole()
    assert page.texts(".record b") == [f"{path}, record {n}" for n in range(17)]
    assert page.texts(".record pre")[11].startswith(r"\x00\x1b<b>zzqx</b>😀")
    page.press("Where else?", ".record:nth-child(12)")
    page.sees(".record:nth-child(12)", "Served 15 times: 3 earlier, step 3 row 0, ")
    page.sees(".record:nth-child(12)", "step 14 row 0 (this one). Next at step 15 row 0.")
    page.press("3 earlier")
    page.press("step 1 row 0")
    page.sees("#step-summary", "Step 1 has")
    wait_until(lambda: "zzqx" in page.focused.text and "Row" not in page.focused.text, "the record")

    page.press("Exclude", page.focused)
    page.sees("#confirm", f"record 11 of {path}")
    wait_until(page.find("#confirm [type=submit]").is_enabled, "the dry run")
    assert service.rest("GET", f"/v1/jobs/{job}/changes").json() == []
    page.find("#confirm [type=submit]").click()
    page.sees(".sought", "Change #1 was made")
    assert page.focused.get_attribute("data-writes") == ""
    (change,) = service.rest("GET", f"/v1/jobs/{job}/changes").json()
    later = service.rest("GET", f"/v1/jobs/{job}/steps/{change['step']}?full=true").text
    assert ("record, 10" in later, "zzqx" in later) == (True, False)


@pytest.mark.parametrize(
    "shape",
    [
        {"mode": "pad", "seq_len": 64},
        {"mode": "pack", "seq_len": 64, "repack": True},
        {"mode": "binpack", "seq_len": 64},
        {"mode": "bucket", "buckets": {64: 2}, "batch_size": None},
    ],
    ids=lambda shape: shape["mode"],
)
def test_the_labelled_part_is_underlined(browser, service, shape):
    path = service.records([{"prompt": "😀é ask ", "completion": "😀 say"}] * 12)
    source = {"path": path, "prompt": "prompt", "completion": "completion"}
    page = StepDialog(browser, service, service.job(sources={"a": source}, **BYTES | shape))
    page.show_whole()
    assert (page.texts(".record pre")[0], page.texts("mark")[0]) == (
        "😀é ask 😀 say<256>",
        "😀 say<256>",
    )
    assert page.find("mark").value_of_css_property("text-decoration-line") == "underline"


@pytest.mark.parametrize(
    "shape",
    [{"mode": "pack"}, {"mode": "pack", "repack": True}, {"mode": "binpack", "overlong": "split"}],
    ids=["pack", "repack", "split"],
)
def test_a_divided_record_says_that_it_goes_on(browser, service, shape):
    source = {"path": service.records([{"text": "a" * 8 + "b" * 8 + "c" * 7}])}
    job = service.job(sources={"a": source}, seq_len=8, **shape, **BYTES | {"batch_size": 3})
    page = StepDialog(browser, service, job)
    page.find("#inspect [name=whole]").click()
    wait_until(lambda: len(page.texts(".record")) == 3, "the records")
    said = [text.rpartition(" · it ")[2] for text in page.texts(".record .spacer")]
    assert sorted(zip((text[0] for text in page.texts(".record pre")), said, strict=True)) == [
        ("a", "continues elsewhere"),
        ("b", "begins and continues elsewhere"),
        ("c", "begins elsewhere"),
    ]


def test_ids_without_a_tokenizer_show_as_numbers_with_many_labelled_parts(browser, service):
    ids, mask = np.arange(90, 390).tolist(), [n % 3 > 0 for n in range(300)]
    source = {"path": service.records([{"ids": ids, "mask": mask}] * 8), "tokens": "ids"}
    job = service.job(sources={"a": source | {"loss_mask": "mask"}}, mode="pad", seq_len=300)
    page = StepDialog(browser, service, job)
    page.show_whole()
    assert page.texts(".record pre") == [" ".join(map(str, ids))]
    assert page.texts("mark") == [f" {n + 1} {n + 2}" for n in ids[::3]]


def test_a_long_record_comes_in_pieces_and_a_streamed_one_says_what_it_cannot(browser, service):
    text = ("😀" + " word" * 19 + "... ") * 2100
    source = {"path": service.records([{"text": text}] * 2), "streaming": True}
    page = StepDialog(browser, service, service.job(sources={"a": source}, batch_size=2))
    page.show_whole()
    page.press("… 205,000 more characters")
    page.press("… 5,000 more characters")
    assert page.texts(".record pre") == [text]
    page.press("Why can it not")
    page.sees(".record [role=status]", "A streamed source keeps no index")
    assert page.texts("#rows [data-writes]") == []


def test_a_row_of_hundreds_of_records_and_a_label_are_shown(browser, service):
    source = {"path": service.records([{"text": "a"}] * 500)}
    job = service.job(sources={"a": source}, mode="pack", seq_len=500, **BYTES)
    page = StepDialog(browser, service, job)
    page.press("Show whole")
    wait_until(lambda: page.texts(".record"), "the records")
    page.press("… 50 more records")
    assert len(set(page.texts(".record b"))) == 250

    source = {"path": service.records([{"text": "ask", "kind": 1}] * 2), "label": "kind"}
    job = service.job(sources={"a": source}, mode="pad", seq_len=8, **BYTES)
    page = StepDialog(browser, service, job)
    page.show_whole()
    assert (page.texts(".record pre"), page.texts("mark")) == (["ask<256>", "1"], ["1"])


def test_thousands_of_rows_come_in_pages(browser, service):
    job = service.job({"a": 5000}, batch_size=4096, shuffle=False)
    page = StepDialog(browser, service, job)
    page.press("Later rows")
    page.sees("#step-summary", "4,096 rows, over all ranks; these are rows 50 to 99.")
    page.type("row", 4096)
    page.sees("#inspect .error", "only rows 0 to 4,095")
    page.type("row", 4090)
    page.sees("#step-summary", "rows 4,090 to 4,095")
    assert not page.find("#later-rows").is_displayed()
    page.find("#inspect [name=whole]").click()
    page.sees("#rows", "Show less")
    page.press("Earlier rows")
    page.sees("#step-summary", "rows 4,080 to 4,089")
    assert [text.split()[-1] for text in page.texts(".record b")] == [
        f"4,0{n}" for n in range(80, 90)
    ]


def test_an_open_step_follows_changes_and_training_and_gives_the_keyboard_back(browser, service):
    job = service.job(schedule=[{"step": 3, "weights": {"a": 1, "b": 0}}])
    page = Page(browser, service, job)
    page.sees("#log", "to come")
    page.find("#log .step").send_keys(Keys.ENTER)
    page.sees("#step-summary", "past the horizon")
    assert "b.jsonl" not in page.find("#rows").text
    service.reweight(job, step=3, a=0, b=1)
    page.refresh()
    page.sees("#step-summary", "A change has altered its rows")
    assert "a.jsonl" not in page.find("#rows").text
    with service.loader(job, token="full") as loader:
        take(loader, 1)
        wait_until(lambda: service.status(job)["horizon"] > 3, "the lease")
        page.refresh()
        page.sees("#step-summary", "ahead of training")
        take(loader, 5)
    page.refresh()
    page.sees("#step-summary", "It has been trained on")
    browser.switch_to.active_element.send_keys(Keys.ESCAPE)
    place = "return document.activeElement.closest('li')?.firstChild.textContent"
    wait_until(lambda: browser.execute_script(place) == "#1", "the keyboard's place")

    page.sees("#legend", "Delivered")
    page.find("#chart").send_keys(Keys.LEFT, Keys.LEFT, Keys.ENTER)
    page.sees("#step-summary", "Step 3 has")
    browser.switch_to.active_element.send_keys(Keys.ESCAPE)
    page.loses("#inspect")
    browser.switch_to.active_element.send_keys(Keys.LEFT)
    page.sees("#legend", "Delivered in step 2")
