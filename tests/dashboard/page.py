"""The dashboard in a browser, logged in and showing a job."""

from tests.support import wait_until


class Page:
    def __init__(self, browser, service, job, token="full"):
        self.browser = browser
        browser.get(f"{service.url}/healthz")
        browser.execute_script("sessionStorage.clear()")
        browser.get(f"{service.url}/#job={job}")
        if token:
            self.log_in(token)

    def log_in(self, token):
        self.sees("#login", "needs a token")
        self.find("#login input").send_keys(token + "\n")

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def sees(self, selector, text):
        wait_until(lambda: text in self.find(selector).text, f"{text!r} in {selector}", 10)

    def refresh(self):
        """Have it ask at once, as it does when its tab comes back."""
        self.browser.execute_script("document.dispatchEvent(new Event('visibilitychange'))")

    def loses(self, selector):
        wait_until(lambda: not self.find(selector).is_displayed(), f"{selector} to go", 10)
