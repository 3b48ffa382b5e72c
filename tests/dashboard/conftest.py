"""One server with tokens, and one headless Chromium."""

import os

import pytest
from selenium import webdriver

from tests.support.programs import require
from tests.support.service import GATE, Service


class Guarded(Service):
    def rest(self, method, path, body=None):
        return super().rest(method, path, body, headers={"Authorization": "Bearer full"})


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    env = os.environ | {"FEEDLINE_TOKEN": "full", "FEEDLINE_READER_TOKEN": "reader"}
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "gate.py").write_text(GATE)
    with Guarded(folder, "--allow-import", "gate", env=env) as server:
        yield server


@pytest.fixture(scope="session")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    off = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    flags = ["headless", "no-first-run", "window-size=1280,1180", *(f"disable-{n}" for n in off)]
    flags.append("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.accept_insecure_certs = True  # The tests are their own authority.
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    # With the driver's path given, Selenium downloads nothing and sends no statistics.
    with webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    """The browser, whose console must end with no error but refused requests."""
    yield chromium
    assert [line for line in chromium.get_log("browser") if line["source"] != "network"] == []
