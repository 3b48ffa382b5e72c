"""The dialogs that change a job, as an operator fills them in."""

from selenium.webdriver import Keys

from tests.dashboard.page import Page
from tests.support import wait_until

FIELD = "dialog[open] :is([name='{0}'], [aria-label='Weight of {0}'])"
SHOWN_TEXT = """
const node = document.querySelector(arguments[0]);
return node?.checkVisibility() ? node.innerText : "";
"""
HOLD_CHANGES = """
const send = fetch;
window.held = [];
window.fetch = async (url, options) => {
  const answer = await send(url, options);
  if (!url.includes(arguments[0])) return answer;
  return new Promise((pass, lose) => held.push({ pass: () => pass(answer), lose }));
};
"""


class Operator(Page):
    """A page on one job, with at most one dialog open."""

    def __init__(self, browser, service, job):
        super().__init__(browser, service, job)
        self.service, self.job = service, job
        self.sees("#name", job)

    def text(self, selector):
        return self.browser.execute_script(SHOWN_TEXT, selector)

    def sees(self, selector, text):
        wait_until(lambda: text in self.text(selector), f"{text!r} in {selector}", 20)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def open(self, button):
        """Click a button, by its id or its label, and wait for the present values."""
        selector = f"[id='open-{button}'], [aria-label='{button}']"
        wait_until(lambda: self.all(selector), button)
        self.find(selector).click()
        wait_until(lambda: self.all(".fields:not([hidden]), dialog .error:not(:empty)"), "the form")

    def field(self, name):
        return self.find(FIELD.format(name))

    def value(self, name):
        return self.browser.execute_script(
            "return document.querySelector(arguments[0]).value", FIELD.format(name)
        )

    def type(self, name, text):
        self.field(name).send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.BACKSPACE, text)

    def choose(self, source):
        self.field("source").send_keys(source)

    def press(self, label):
        """Click the dialog's button once it bears this label."""
        path = f"//dialog[@open]//button[.='{label}' and not(@disabled)]"
        wait_until(lambda: self.browser.find_elements("xpath", path), label, 20)
        self.browser.find_element("xpath", path).click()

    def apply(self, label="Apply"):
        """Make the change, and wait until it has its step."""
        self.press(label)
        self.closes()
        self.sees("#notice", "effect at step")

    def apply_despite(self, warning, label="Apply"):
        self.press(label)
        self.sees(".review", warning)
        self.apply("Apply anyway")

    def closes(self):
        wait_until(lambda: not self.all("dialog .fields"), "the dialog to close", 20)

    def hold(self, query):
        """Keep back the answers to the requests with this in their URL."""
        self.browser.execute_script(HOLD_CHANGES, query)

    def holds(self):
        wait_until(lambda: self.browser.execute_script("return held.length"), "an answer")

    def release(self, how="pass"):
        self.holds()
        self.browser.execute_script("held.shift()[arguments[0]]()", how)

    def rest(self, method, route, body=None):
        answer = self.service.rest(method, f"/v1/jobs/{self.job}/{route}", body)
        assert answer.is_success, answer.text
        return answer.json()

    def changes(self):
        return self.rest("GET", "changes")

    def weights(self, step=0):
        sources = self.rest("GET", f"mixture?step={step}")["sources"]
        return {name: source["weight"] for name, source in sources.items()}

    def keys(self, name):
        return self.rest("GET", f"source?name={name}")["spec"]
